"""How rows find their cases, and how several rows or tables become one label."""

import pytest

from tests.data.tabled import catalog, files, numbered, read
from tests.making import refused

READERS = "image,rad_id,class_name\n0,A,x\n0,A,y\n0,A,y\n0,B,x\n0,C,No finding\n1,A,y\n1,B,y\n"


def test_a_row_for_each_finding_or_box(tmp_path):
    files(tmp_path, "0.png", "1.png", labels="image_id,class_name,x\n0,Fluid,1\n0,Spot,2\n0,spot,3\n1,No finding,\n")
    assert read(tmp_path, multi_label=True, classes={"spot": "Spot"}) == ["Fluid|Spot", "No Finding"]


def test_a_row_for_each_finding_that_says_whether_it_is_present(tmp_path):
    files(tmp_path, "0.png", "1.png", labels="image,finding,present\n0,a,1\n0,b,0\n1,a,0\n")
    assert read(tmp_path) == ["a", "No Finding|?b"]


@pytest.mark.parametrize(
    ("rule", "label"), [("majority", "x"), ("any", "x|y"), ("all", "No Finding"), ("unknown", "No Finding|?x|?y")]
)
def test_readers_of_findings_are_merged_as_asked(rule, label, tmp_path):
    files(tmp_path, "0.png", "1.png", labels=READERS)
    assert read(tmp_path, multi_label=True, disagreement=rule) == [label, "y"]
    files(tmp_path, labels="image,rad_id,x,y\n0,A,1,1\n0,B,1,0\n0,C,0,0\n1,A,0,1\n1,B,-1,1\n")
    assert read(tmp_path, multi_label=True, disagreement=rule) == [label, "y"]


def test_readers_of_classes_vote_and_a_tie_is_no_label(tmp_path):
    files(tmp_path, "0.png", "1.png", "2.png", labels="image,label\n0,a\n0,b\n0,b\n1,a\n1,b\n2,nan\n2,a\n")
    assert read(tmp_path, disagreement="majority") == ["b", "", "a"]
    assert read(tmp_path, classes={"b": "a"}) == ["a"] * 3


def test_a_patients_visits_are_not_added_up(tmp_path):
    files(tmp_path, "p1/0.png", "p1/1.png", labels="patient,label\np1,a|b\np1,c\n")
    with refused("rows 2 and 3 disagree"):
        catalog(tmp_path)


def test_training_and_validation_in_two_tables(tmp_path):
    files(tmp_path, "0.png", "1.png", "2.png", train="image,a,b\n0,1,1\n1,0,0\n", valid="image,a,B2\n2,0,0\n")
    assert read(tmp_path, multi_label=True) == ["a|b", "No Finding", "No Finding|?b"]
    assert read(tmp_path, multi_label=True, classes={"B2": "b"})[2] == "No Finding"
    assert read(tmp_path, "split", multi_label=True) == ["", "", "val"]
    files(tmp_path, valid="image,a,b\n2,0,0\n7,1,0\n")
    assert catalog(tmp_path, multi_label=True).missing == [("7", "does not exist (valid.csv, row 3)")]


def test_a_second_table_of_the_same_cases_only_adds_columns(tmp_path, log):
    numbered(tmp_path, "label", "a", "b")
    files(tmp_path, more="image,diagnosis,patient\n0,flu,p0\n1,cold,p1\n5,flu,p5\n")
    cases = catalog(tmp_path, labels=[tmp_path / "labels.csv", tmp_path / "more.csv"]).cases
    assert cases[["label", "patient", "column:diagnosis"]].to_numpy().tolist() == [
        ["a", "p0", "flu"],
        ["b", "p1", "cold"],
    ]
    assert "more.csv: 1 rows match no image" in log.text


@pytest.mark.parametrize("order", [1, -1])
def test_labels_by_study_reach_images_through_another_table(order, tmp_path):
    files(tmp_path, "x.png", "y.png", "z.png", studies="Study,label\n7,a\n8,b\n9,b\n")
    files(tmp_path, images="file,study_id\nx,007\ny,007\nz,008\n")
    found = catalog(tmp_path, labels=[tmp_path / "studies.csv", tmp_path / "images.csv"][::order])
    assert list(found.cases["label"]) == ["a", "a", "b"] and [key for key, _ in found.missing] == ["9"]


@pytest.mark.parametrize(
    "name",
    [
        "data/img/007.png",
        r"C:\Users\me\scans\img\007.PNG",
        "/mnt/old/img/007.png",
        "v1.0/img/007.png",
        "7",
        "7.0",
        "7.png",
    ],
)
def test_names_that_are_certain_match(name, tmp_path):
    text = f"image,label\n{name},a\n{name.replace('7', '8')},b\n"
    assert read(files(tmp_path / "data", "img/007.png", "img/008.png", labels=text)) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "file", "words"),
    [
        ("siteB/img/1.png", "siteA/img/1.png", "row 2"),
        ("valid/1.png", "1.png", "row 2"),
        ("1.2E+11", "120000000000.png", "rounded"),
        ("1.dcm", "1.png", "does not exist"),
    ],
)
def test_names_that_are_not_certain_are_shown_beside_a_file(name, file, words, tmp_path):
    with refused(name, f"found without a row: {file}", words):
        catalog(files(tmp_path, file, labels=f"image,label\n{name},a\n"))


def test_a_number_does_not_take_a_file_that_has_its_own_row(tmp_path):
    found = catalog(files(tmp_path, "007.png", labels="image,label\n007,a\n7,b\n"))
    assert list(found.cases["label"]) == ["a"] and found.missing[0][0] == "7"


def test_folders_that_differ_only_in_letter_case(tmp_path):
    files(tmp_path, "HAM_1/x.png", "HAM_2/y.png", "ham_1/x.png", "ham_2/y.png", labels="image,dx\nx,a\ny,b\n")
    assert read(tmp_path, "image") == read(tmp_path, "image", exclude="ham_*") == ["HAM_1/x.png", "HAM_2/y.png"]
    assert read(tmp_path, "image", exclude="HAM_*") == ["ham_1/x.png", "ham_2/y.png"]
    assert read(tmp_path, "image", exclude="Ham_1") == ["HAM_2/y.png"]


def test_include_and_exclude_read_the_tables_columns(tmp_path):
    numbered(tmp_path, "label,View Position,scan_site", "a,PA,x", "b,LATERAL,x", "c,PA,y", "NA,LL,y")
    (tmp_path / "1.png").unlink()
    found = catalog(tmp_path, include="ViewPosition=PA")
    assert list(found.cases["label"]) == ["a", "c"] and not found.missing
    assert read(tmp_path, exclude=["scan_site=y"]) == read(tmp_path, include="label=a") == ["a"]
    with refused("'scan_sight'", "scan_site"):
        catalog(tmp_path, include="scan_sight=x")
