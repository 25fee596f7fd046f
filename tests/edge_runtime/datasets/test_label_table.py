import csv
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime import UserError
from edge_runtime.common.csv_tables import write_table
from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.datasets.label_table import read_label_table
from tests.support.annotation_formats import write_images


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "Line 1").mkdir()
    for name in ("a.png", "ü b.PNG"):
        (tmp_path / "Line 1" / name).write_text(name)
    return tmp_path


def write_text(directory, text, name="labels.csv"):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / name


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nLine 1/a.png,rust\nLine 1/ü b.PNG,ok\n",
        "\ufeffLabel;Path\r\nrust;Line 1\\a.png\r\n;\r\nok;line 1\\Ü B.png\r\n",
        'Batch 7, night\n\npath\tlabel\tnote\n"Line 1/a.png"\t rust \tx\nLine 1/ü b.PNG\tok\n',
        "File Name,Defect Type,name\nLine 1/a.png,rust,x\nLine 1/ü b.PNG,ok,y\n",
        "image,path,class,label\n1,Line 1/a.png,1,rust\n2,Line 1/ü b.PNG,2,ok\n",
        "sep=;\npath;label\nD:\\qa\\Line 1\\a.png;rust\n\\\\nas\\qa\\Line 1\\u\u0308 b.PNG;ok",
    ],
)
def test_table_variants_give_the_same_rows(directory, text):
    entries = [
        (entry.path.name, entry.label) for entry in read_label_table(write_text(directory, text))
    ]
    assert entries == [("a.png", "rust"), ("ü b.PNG", "ok")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nr,result\na,b", r"columns path and label.*'nr', 'result'"),
        ("file,class,category\na,b,c", "'class' and 'category'. Name only the right one label"),
        ('path,label,note\nLine 1/a.png,x,"as above\nLine 1/a.png,y,3"', "stray quotes"),
        ("path,label\nD:\\Line 1\\a.png,x\nD:\\qa\\Line 1\\a.png,y", "line 3"),
        ("path,label\nLine 1/a.png,x\ngone.png,y", "line 3: gone.png"),
        ("path,label\nLine 1/a.png,rust, light", "line 2, has more cells"),
        ('path,label\nLine 1/a.png,"rust\nLine 1/ü b.PNG,ok', "Check its quotes"),
        ("path,label,Label\nLine 1/a.png,x,y", "two columns that could be the label"),
        ("path,label\nC:\\x\\Line 1\\a.png,x\nC:\\y\\Line 1\\a.png,y", "line 3"),
        ("path,label,group\nLine 1/a.png,x,1\nLine 1/a.png,x,2", "two groups"),
        ("path,label\nLine 1/ü b.PNG,x".encode("cp1252"), "CSV UTF-8"),
        ("path,label\n", "no rows"),
    ],
)
def test_ambiguous_tables_are_refused_with_the_cause(directory, text, message):
    with pytest.raises(UserError, match=message):
        load_dataset(write_text(directory, text))


def test_rows_are_votes_and_corrections_replace_them(directory):
    rows = "Line 1/a.png,Rust\nLine 1/a.png,rust\nLine 1/a.png,rust\nLine 1/a.png,ok\n"
    labels = write_text(directory, f"path,label\n{rows}Line 1/ü b.PNG,\n")
    dataset = load_dataset(labels)
    assert (dataset.classes, dataset.label_counts.tolist()) == (["ok", "rust"], [[1, 3], [0, 0]])
    fixed = load_dataset(
        labels, [write_text(directory, "path,label\nLine 1/a.png,dent", "fix.csv")]
    )
    assert (fixed.classes, fixed.trusted.tolist()) == (["dent"], [True, False])


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1))
def test_any_label_survives_a_table_and_is_no_formula(tmp_path_factory, label):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    write_table(path, ("path", "label"), [("t.csv", label)])
    with path.open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1][1][0] not in "=+-@"
    assert read_label_table(path)[0].label.lstrip("'") == label.lstrip("'")


def test_correction_applies_to_a_copy_of_the_data_set(tmp_path):
    write_images(tmp_path / "original/good")
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    rows = f"{tmp_path}/original/good/a.png,pit\ngood/b.png,dent\n"
    dataset = load_dataset(copy, [write_text(tmp_path, f"path,label\n{rows}")])
    assert dataset.classes == ["dent", "good", "pit"]
    assert dataset.label_counts.tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0], [0, 1, 0]]
    assert dataset.trusted.tolist() == [True, True, False, False]


def test_correction_keeps_mask_and_group_unless_it_brings_its_own(tmp_path):
    write_images(tmp_path)
    header = "path,label,group,mask\n"
    labels = write_text(tmp_path, header + "a.png,pit,1,d.png\nb.png,pit,,d.png\nc.png,pit,,d.png")
    fixes = write_text(tmp_path, header + "a.png,dent,,\nb.png,dent,2,a.png\nc.png,good,,", "f.csv")
    dataset = load_dataset(labels, [fixes])
    assert dataset.groups == ["1", "2", ""]
    regions = [mask and (mask[0].label, mask[0].shape.path.name) for mask in dataset.masks]
    assert regions == [("dent", "d.png"), ("dent", "a.png"), None]


def test_differing_corrections_are_votes_and_not_trusted(tmp_path):
    write_images(tmp_path / "data/good")
    rows = "path,label\ngood/a.png,pit\ngood/a.png,dent\n"
    dataset = load_dataset(tmp_path / "data", [write_text(tmp_path, rows)])
    assert (dataset.label_counts[0].tolist(), dataset.trusted[0]) == ([1, 0, 1], False)
