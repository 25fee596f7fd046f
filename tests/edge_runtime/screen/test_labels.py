"""Decisions, their export as a table, the queue order, and the comparison of two models."""

import csv
import sqlite3
from contextlib import closing
from datetime import timedelta

import cv2
import msgspec
import pytest

from edge_runtime.common.csv_tables import write_table
from edge_runtime.datasets.label_table import read_label_table
from edge_runtime.errors import UserError
from edge_runtime.model.model_file import ClassInfo, Thresholds
from edge_runtime.review.decisions import DATABASE_FILE, SCHEMA, Decisions, get_image_name
from edge_runtime.review.labels import write_labels
from edge_runtime.review.ranking import rank_views
from edge_runtime.storage.database import open_database
from tests.support.commands import run_trainer
from tests.support.screens import NOON, create_result
from tests.support.tiny_model import draw_part, write_model
from trainer import evaluate
from trainer.data.classes import match_spelling


def add_decisions(directory, *results):
    with Decisions(directory) as decisions:
        for index, result in enumerate(results):
            decisions.add_decision(result, f"class {index}", bytes([index]))


def test_export_mixes_stations_and_products_only_on_request(tmp_path):
    add_decisions(
        tmp_path,
        create_result(1, station="a", product="nut", context={"coil": 7}),
        create_result(1, station="b", product="nut"),
        create_result(2, station="b", product="bolt"),
    )
    output_directory = tmp_path / "out"
    for stations, product, message in [
        ((), None, "from a, b. Give --station"),
        (("c",), None, "from a, b. Give --station"),
        (("b",), None, "'bolt', 'nut'. Choose one with --product"),
        (("a",), "bolt", "'nut'. Choose one with --product"),
    ]:
        with pytest.raises(UserError, match=message):
            write_labels(tmp_path, output_directory, stations, product)
    entries = read_label_table(write_labels(tmp_path, output_directory, ("a", "b"), "nut", "coil"))
    assert [(e.label, e.group, e.path.read_bytes()) for e in entries] == [
        ("class 0", "7", b"\0"),
        ("class 1", "", b"\1"),
    ]


def test_export_keeps_the_groups_and_masks_of_the_previous_table(tmp_path):
    add_decisions(tmp_path, create_result(1, context={"coil": "-7"}))
    table = write_labels(tmp_path, tmp_path / "out", group_by="coil")
    table.with_name("mask.png").touch()
    table.write_bytes(table.read_bytes().replace(b"-7,,", b"-7,mask.png,"))
    add_decisions(tmp_path, create_result(2))
    entries = read_label_table(write_labels(tmp_path, tmp_path / "out"))
    assert [(e.group, bool(e.mask)) for e in entries] == [("-7", True), ("", False)]
    assert "-7,mask.png," in table.read_text()


def test_same_seq_from_another_state_directory_is_another_image(tmp_path):
    add_decisions(
        tmp_path, create_result(1), create_result(1, captured_at=NOON + timedelta(days=1))
    )
    assert (
        len({entry.path for entry in read_label_table(write_labels(tmp_path, tmp_path / "out"))})
        == 2
    )


def test_format_1_decision_is_migrated_and_replaced_by_a_named_one(tmp_path):
    result = create_result(1)
    with closing(open_database(tmp_path / DATABASE_FILE, [SCHEMA])) as database:
        row = get_image_name(result), NOON.isoformat(), msgspec.json.encode(result)
        database.execute("INSERT INTO decisions VALUES (1, ?, 's', NULL, 'old', ?, NULL, ?)", row)
    with Decisions(tmp_path) as decisions:
        assert [(d.label, d.reviewer, d.boxes) for d in decisions.get_effective()] == [
            ("old", None, [])
        ]
        for reviewer, label in [("A", "rust"), ("B", "stain"), ("A", "dent")]:
            decisions.add_decision(result, label, b"png", reviewer)
        assert [d.label for d in decisions.get_effective()] == ["stain", "dent"]


def test_shortcut_keys_never_move(tmp_path):
    with Decisions(tmp_path) as decisions:
        assert decisions.assign_keys(create_result(1), ["good", "rust"]) == {1: "good", 2: "rust"}
        decisions.assign_keys(create_result(1), ["typo", "good", "rust"])
        decisions.assign_keys(create_result(1, product="other"), ["hole"])
    with Decisions(tmp_path) as decisions:
        keys = decisions.assign_keys(create_result(1), ["dent", "Rust", "good"])
    assert keys == {1: "good", 2: "Rust", 4: "dent"}


def test_queue_order_prefers_uncertain_images_unlike_the_reviewed_ones():
    def create_view(seq, **fields):
        return create_result(seq, captured_at=NOON + timedelta(seconds=seq / 2), **fields)

    unknown = {"reason": "unfamiliar", "label": "good", "confidence": 0.99}
    pending = [
        create_view(100, reason="unsure", label="rust", confidence=0.9),
        create_view(200, reason="unsure", label="stain", confidence=0.6),
        create_view(300, novelty=2, **unknown),
        create_view(400, novelty=3, **unknown),
    ]

    def rank_seqs(reviewed):
        return [view.seq for view in rank_views(pending, reviewed)]

    assert rank_seqs([]) == [400, 300, 200, 100]
    assert rank_seqs([create_view(401, **unknown)]) == [300, 200, 100, 400]
    assert rank_seqs([create_view(seq, **unknown) for seq in range(10)]) == [200, 400, 300, 100]


def test_export_refuses_foreign_table_and_unusable_database(tmp_path):
    with pytest.raises(UserError, match="holds no decisions"):
        write_labels(tmp_path, tmp_path)
    add_decisions(tmp_path, create_result(1))
    (tmp_path / "labels.csv").write_text("path,label\nmine.png,good\n")
    with pytest.raises(UserError, match="another --out"):
        write_labels(tmp_path, tmp_path)
    with closing(sqlite3.connect(tmp_path / DATABASE_FILE)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="Upgrade edge-inspect"):
        write_labels(tmp_path, tmp_path / "out")
    (tmp_path / DATABASE_FILE).write_bytes(b"corrupt" * 100)
    with pytest.raises(UserError, match="restore it from a backup"):
        write_labels(tmp_path, tmp_path / "out")


def test_formulas_are_escaped_after_semicolons(tmp_path):
    write_table(tmp_path / "t.csv", ("path", "label"), [("t.csv", "a;=1+1; @b\n-c")])
    with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
        cells = [cell.strip() for row in csv.reader(file, delimiter=";") for cell in row]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    assert read_label_table(tmp_path / "t.csv")[0].label == "a;=1+1; @b\n-c"


def test_class_keeps_the_running_models_spelling():
    assert match_spelling(["Rust", "Dent"], [ClassInfo("rust", 1)]) == ["rust", "Dent"]


def test_comparison_lists_new_escapes_first(tmp_path):
    appearances = {"good/a": "good", "rust/b": "rust", "stain/c": "stain", "stain/hidden": "good"}
    for name, appearance in appearances.items():
        path = tmp_path / f"data/{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), draw_part(appearance))
    classes = [ClassInfo("good", 1), ClassInfo("rust", 2), ClassInfo("other", 4)]
    strict = Thresholds(pass_at=1)
    running = write_model(tmp_path / "running.onnx", classes=classes, thresholds=strict)
    new = write_model(tmp_path / "new.onnx")

    comparison = evaluate(new, tmp_path / "data", against=running).comparison
    assert [(c.path.rpartition("/")[2], c.escapes) for c in comparison.changes] == [
        ("hidden.png", True),
        ("a.png", False),
        ("c.png", False),
    ]
    counts = [
        (t.right, t.defects_passed, t.good_held_back) for t in (comparison.running, comparison.new)
    ]
    assert counts == [(2, 0, 1), (3, 1, 0)]
    text = run_trainer("evaluate", new, tmp_path / "data", "--against", running).stdout
    assert "Verdicts that change: 2. Only the class changes: 1." in text
    assert "passes defects that the running one stops: 1." in text
