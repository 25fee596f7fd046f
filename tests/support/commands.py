import sys
from pathlib import Path

from typer.testing import CliRunner

from trainer.cli import app

TRAINER = Path(sys.executable).with_name("trainer")
QUICK = "--auditor", "none", "--size", "96", "--blocks", "3", "--steps", "24", "--device", "cpu"
TINY = "--backbone", "test_resnet", "--weights", "random", "--size", "32", "--device", "cpu"
"""A network that trains in a second."""


def run_trainer(*arguments, status=0):
    """Run the command in this process. An exception that it does not handle fails the test."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def get_true_label(path):
    return Path(path).name.split("_")[0]
