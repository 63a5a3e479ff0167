"""What cells and the names of folders mean."""

import json
import random
import zipfile

import numpy as np
import openpyxl
import pytest

from monai_dtsc.data.tables import read_cells
from tests.data.tabled import catalog, files, numbered, read
from tests.making import cohort, refused, with_table


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("Train/Test", ["Train", "TEST", "", "valid"]),
        ("phase", ["training set", "hold-out", "nan", "validate"]),
        ("Set Id", ["train_1", "external test", "-", "dev"]),
        ("group", ["tr", "ts", "unlabeled", "val"]),
    ],
)
def test_a_split_column_is_known_by_its_values(heading, cells, tmp_path):
    numbered(tmp_path, f"label,{heading}", *(f"a,{cell}" for cell in cells))
    assert read(tmp_path, "split") == ["train", "test", "", "val"]
    assert read(tmp_path, "split", split_column="none") == [""] * 4


def test_a_split_column_with_a_strange_word_is_not_ignored(tmp_path):
    with refused("row 2", "cohort is 'discovery'"):
        catalog(numbered(tmp_path, "label,cohort", "a,discovery", "b,discovery", "b,test"))
    assert read(numbered(tmp_path / "other", "label", "control", "test")) == ["control", "test"]


def test_other_columns_are_no_split(tmp_path):
    numbered(tmp_path, "label,quality,note", "a,valid,repeat the test", "b,invalid,", "b,valid,fine")
    assert read(tmp_path, "split") == [""] * 3
    assert read(numbered(tmp_path, "label,is_test", "a,1", "b,0", "b,0"), "split") == ["test", "", ""]


@pytest.mark.parametrize("mark", ["#N/A", "nan", "NULL", "?", "-", "n/a", "<NA>", "#VALUE!", "—"])
def test_a_missing_mark_is_no_label(mark, tmp_path):
    assert read(numbered(tmp_path, "label", "a", "b", mark)) == ["a", "b", ""]
    assert read(numbered(tmp_path, "label", "a|b", "b", mark)) == ["a|b", "b", ""]
    assert read(numbered(tmp_path, "a,b", "1,0", "0,1", f"{mark},0")) == ["a", "b", ""]
    assert read(tmp_path, multi_label=True) == ["a", "b", "No Finding|?a"]


def test_marks_that_are_classes_stay(tmp_path):
    assert read(numbered(tmp_path, "label", "-1", "1.0")) == ["-1", "1"]
    assert read(numbered(tmp_path, "label", "+", "-", "++")) == ["+", "-", "++"]
    assert read(numbered(tmp_path, "label", "a", "b", "?"), classes={"?": "unsure"}) == ["a", "b", "unsure"]
    assert read(numbered(tmp_path, "label", "K", "Ca", "na"), known=["Ca", "K", "NA"]) == ["K", "Ca", "NA"]


@pytest.mark.parametrize(
    ("train", "test", "unlabeled"),
    [
        ("train_set", "test_set", "unlabeled_data"),
        ("Training Data", "TestImages", "Unlabelled X-rays"),
        ("seg_train/seg_train", "seg_test/seg_test", "no_label"),
    ],
)
def test_folders_of_a_split_are_no_classes(train, test, unlabeled, tmp_path):
    files(tmp_path, f"{train}/a/1.png", f"{train}/b/2.png", f"{test}/a/3.png", f"{unlabeled}/site/4.png")
    cases = catalog(tmp_path, allow_mixed=True).cases.sort_values("image", key=lambda names: names.str[-5:])
    assert cases[["label", "split"]].to_numpy().tolist() == [["a", "train"], ["b", "train"], ["a", "test"], ["", ""]]


def test_a_folder_may_name_both_side_and_class(tmp_path):
    files(tmp_path, "test/unlabeled/0.png", "test_ill/1.png", "test_well/2.png", "train_ill/3.png", "train_well/4.png")
    assert read(tmp_path) == ["", "ill", "well", "ill", "well"]
    assert read(tmp_path, "split") == ["test"] * 3 + ["train"] * 2


def test_no_finding_makes_the_empty_cells_of_its_row_absent(tmp_path):
    numbered(tmp_path, "No Finding,Fluid,Tube", "1.0,,", ",1.0,", "1.0,,1.0", ",,")
    assert read(tmp_path, multi_label=True) == read(tmp_path) == ["No Finding", "Fluid|?Tube", "Tube", ""]
    assert read(tmp_path, label_column=["Fluid"], multi_label=True) == ["No Finding", "Fluid", "No Finding", ""]


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        ({}, ["a", "No Finding|?a", "b", ""]),
        ({"blank": "unknown"}, ["a|?b", "", "b", ""]),
        ({"blank": "absent"}, ["a", "No Finding|?a", "b", "No Finding"]),
        ({"uncertain": "present"}, ["a", "a", "b", ""]),
        ({"uncertain": "absent"}, ["a", "No Finding", "b", ""]),
    ],
)
def test_empty_and_uncertain_cells(keys, labels, tmp_path):
    assert read(numbered(tmp_path, "a,b", "1,", "-1.0,", "0,1", ","), multi_label=True, **keys) == labels


def test_the_summary_counts_each_findings_positives_negatives_and_unknowns(tmp_path):
    rows = "".join(f"{k:03d},{(1, 0, 0, -1)[k % 4]},{k % 2}\n" for k in range(12))
    summary = cohort(with_table(tmp_path, "image,Fluid,Spot\n" + rows), multi_label=True).summary()
    assert "Fluid: 3 positive, 6 negative, 3 unknown\nSpot: 6 positive, 6 negative, 0 unknown" in summary


def test_one_finding_column(tmp_path):
    numbered(tmp_path, "Fluid,Spot", "1.0,0", "0.0,0", "-1.0,0")
    assert read(tmp_path, label_column="Fluid", multi_label=True) == ["Fluid", "No Finding", ""]
    assert read(tmp_path, label_column="Fluid", classes={"-1": "unlabeled"}) == ["1", "0", ""]


def test_a_finding_without_a_column_is_unknown(tmp_path):
    keys = {"known": ["Fluid", "Mass", "Spot"], "multi_label": True, "label_separator": ";"}
    assert read(numbered(tmp_path, "fluid,Spot", "1,1", "0,0"), **keys) == ["Fluid|Spot|?Mass", "No Finding|?Mass"]
    numbered(tmp_path, "Effusion,diagnosis", "1,flu", "0,cold")
    assert read(tmp_path, classes={"Effusion": "Fluid"}, **keys) == ["Fluid|?Mass|?Spot", "No Finding|?Mass|?Spot"]


def test_facts_about_new_cases_are_no_labels(tmp_path):
    numbered(tmp_path, "smoker,portable", "1,1", "0,0")
    assert read(tmp_path, known=["a", "b"], multi_label=True) == read(tmp_path, known=["a", "b"]) == ["", ""]


def test_a_column_of_marks_with_slips_is_not_dropped(tmp_path):
    with refused("row 4", "b is '(1.0)'"):
        catalog(numbered(tmp_path, "a,b", "1,1", "0,0", "1,(1.0)"), multi_label=True)


def test_extra_columns_are_no_classes(tmp_path):
    numbered(tmp_path, "MEL,NV,score_weight,Remarks,Age,site", "1,0,1.0,,61,arm", "0,1,0.0,x,47,leg")
    assert read(tmp_path) == read(tmp_path, multi_label=True) == ["MEL", "NV"]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["['b', ' a, left']", "['b']", "[]", "['']"], ["a, left|b", "b", "No Finding", ""]),
        (["[0]", "[1]", "[2]"], ["0", "1", "2"]),
        (["[0, 2]", "[1]"], ["0|2", "1"]),
        (["[0 1 0]", "[1. 0. 0.]"], ["1", "0"]),
        (["[1, 1]", "[0, 0]", "[-1, 1]"], ["0|1", "No Finding", "1|?0"]),
    ],
)
def test_lists_in_cells(cells, labels, tmp_path):
    assert read(numbered(tmp_path, "label", *(f'"{cell}"' for cell in cells))) == labels


def test_a_datalists_lists_of_one_number_are_classes(tmp_path):
    entries = [{"image": f"{k}.png", "label": [k]} for k in range(3)]
    files(tmp_path, "0.png", "1.png", "2.png")
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"0": "a", "1": "b", "2": "c"}, "training": entries}))
    assert read(tmp_path) == ["a", "b", "c"] and catalog(tmp_path).task.exclusive


def test_valid_utf8_is_always_read_as_utf8(tmp_path):
    draw = random.Random(0)
    letters = "≥Ⅰ°µé×±ßΩ中 5m"
    for name in ["≥5mm", "Grade Ⅰ", *("a" + "".join(draw.choices(letters, k=6)) + "z" for _ in range(100))]:
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            (tmp_path / "a.csv").write_text(f"{name},b\n", encoding)
            assert read_cells(tmp_path / "a.csv") == [[[name, "b"]]]


@pytest.mark.parametrize("stated", ["A1:XFD1048576", "A1:B2"])
def test_a_stray_cell_in_a_workbooks_far_corner_costs_no_memory(stated, tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576" if stated != "A1:B2" else "XFD9000"] = "image", "stray"
    book.save(tmp_path / "made.xlsx")
    with zipfile.ZipFile(tmp_path / "made.xlsx") as made, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as edited:
        for name in made.namelist():
            edited.writestr(name, made.read(name).replace(b"A1:XFD9000", stated.encode()))
    if stated == "A1:B2":
        assert sum(map(len, read_cells(tmp_path / "a.xlsx")[0])) == 1 + 16384
    else:
        with refused("a.xlsx", "30,000,000 cells", "stray cells"):
            read_cells(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("marks", "labels"),
    [([1.0, 0.0, np.nan], ["1", "0", ""]), ([[1, 1], [0, -1], [-1, -1]], ["0|1", "No Finding|?1", ""])],
)
def test_an_archives_labels_may_be_missing(marks, labels, tmp_path):
    parts = {"images": np.zeros((3, 4, 4)), "labels": marks}
    np.savez(
        tmp_path / "a.npz", **{f"{side}_{part}": parts[part] for side in ("train", "val", "test") for part in parts}
    )
    assert read(tmp_path / "a.npz") == labels * 3
