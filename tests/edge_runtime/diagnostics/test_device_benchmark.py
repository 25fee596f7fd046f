import json

from typer.testing import CliRunner

from edge_runtime.cli.ctl import app
from edge_runtime.model.model_file import FP16_FILE, INT8_FILE, MAIN_FILE
from tests.support.tiny_model import build_tiny_graph, write_model


def test_benchmark_times_the_files_of_each_backend_and_fails_on_wrong_outputs(model):
    arguments = ["benchmark", "--model", str(model), "--seconds", "0"]
    write_model(model / FP16_FILE)
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1].split()[:2] == [MAIN_FILE, "cpu"]

    write_model(model / INT8_FILE, build_tiny_graph(gain=1))
    result = CliRunner().invoke(app, [*arguments, "--jsonl"])
    rows = [row for row in map(json.loads, result.stdout.splitlines()) if row["backend"] == "cpu"]
    assert result.exit_code == 1
    assert [row["file"] for row in rows] == [MAIN_FILE, INT8_FILE]
    assert 0 < rows[0]["median_ms"] <= rows[0]["max_ms"]
    assert rows[0]["error"] is None
    assert "does not reproduce the reference outputs" in rows[1]["error"]
