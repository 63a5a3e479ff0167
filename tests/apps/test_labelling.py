"""The loop of suggesting, labelling and training, from no labels on."""

import numpy as np
import pytest
from PIL import Image

import monai_dtsc
from monai_dtsc.apps.choosing import choose_typical
from monai_dtsc.apps.cli import main
from tests.making import class_folders, cohort, labels_of, metrics, refused, save, stripes, table, with_table

SMALL = {"backbone": "small", "image_size": 32}


def add_scans(folder, numbers):
    for number in numbers:
        save(folder / f"{number:03d}.png", stripes(number, number % 2))


def fill_in(path, names=("across", "down")):
    rows = table(path)
    rows.assign(label=[names[int(image[-7:-4]) % 2] for image in rows["image"]]).to_csv(path, index=False)
    return set(rows["image"])


def test_typical_cases_are_the_medoids_of_the_largest_clusters_without_a_label():
    features = np.array([0, 1, 2, 100, 101, 102, 103, 104, 200, 201, 202, 203.0])[:, None]
    patients, labeled = np.arange(12), np.arange(12) == 8
    assert list(choose_typical(features, labeled, patients, 2)) == [5, 1]
    patients[[1, 2]] = patients[5]
    assert list(choose_typical(features, labeled, patients, 2)) == [5, 0]
    assert sorted(choose_typical(np.zeros((4, 1)), np.arange(4) == 0, np.zeros(4), 9)) == [1, 2, 3]


def test_the_loop_starts_from_nothing_and_no_case_changes_sides(tmp_path, monkeypatch):
    data = tmp_path / "data"
    add_scans(data / "images", range(50))
    monkeypatch.chdir(tmp_path)
    before = sorted(data.rglob("*"))
    assert main(["suggest", "data", "--count", "12", "--backbone", "small", "--image_size", "32"]) == 0
    assert sorted(data.rglob("*")) == before and Image.open("suggestions_sheet.png").size == (6 * 200, 2 * 216)
    first = fill_in("suggestions.csv")
    monai_dtsc.train(dataset_dir=data, output_dir="one", method="probe", more_labels="suggestions.csv", **SMALL)
    scores = metrics(tmp_path / "one")
    assert scores["classes"] == ["across", "down"] and scores["counts"]["labeled_train"] == 12

    add_scans(data / "images", range(50, 70))
    monai_dtsc.suggest(data, 20, "second.csv", more_labels="suggestions.csv", **SMALL)
    second = fill_in("second.csv", ("Across", "down"))
    tables = ["suggestions.csv", "second.csv"]
    third = monai_dtsc.suggest(data, 5, "third.csv", more_labels=tables, **SMALL)
    assert len(first | second | set(third["image"])) == 37 and third["doubt"].is_monotonic_decreasing
    later = cohort(data, cross_fit=None, more_labels=tables)
    assert {*later.cases["split"], *table("one/split.csv")["split"]} == {"train"} and len(later.classes) == 2


def test_a_test_split_stays_as_cases_and_labels_are_added(tmp_path):
    data = class_folders(tmp_path / "data", {"across": 10, "down": 10, "unlabeled": 20})
    keys = {"cross_fit": None, "test_size": 0.3}
    before = cohort(data, **keys).cases.set_index("image")["split"]
    monai_dtsc.suggest(data, 8, tmp_path / "next.csv", **keys, **SMALL)
    fill_in(tmp_path / "next.csv")
    add_scans(data / "unlabeled", [0, *range(100, 110)])
    after = cohort(data, **keys, more_labels=tmp_path / "next.csv")
    assert after.cases.set_index("image")["split"][before.index].equals(before)
    assert after.counts() == {
        "labeled_train": 22,
        "labeled_val": 0,
        "labeled_test": 6,
        "unlabeled_train": 23,
        "unused": 0,
    }


@pytest.mark.parametrize("header", ["image,patient", "image,patient,label"])
def test_a_table_with_patients_and_no_labels_gives_one_case_a_patient(header, tmp_path):
    data = with_table(tmp_path / "data", "\n".join([header, *(f"{n:03d}.png,p{n // 2}" for n in range(12))]))
    assert monai_dtsc.suggest(data, 4, tmp_path / "next.csv", **SMALL)["patient"].nunique() == 4
    fill_in(tmp_path / "next.csv")
    (tmp_path / "later.csv").write_text(
        f"image,label\n{min(set(table(data / 'labels.csv')['image']) - set(table(tmp_path / 'next.csv')['image']))},new"
    )
    assert "new" in cohort(data, more_labels=[tmp_path / "next.csv", tmp_path / "later.csv"]).classes


def test_the_first_labels_may_be_findings_and_are_checked_like_any(tmp_path):
    add_scans(tmp_path / "data", range(6))
    file = tmp_path / "first.csv"
    file.write_text("image,label\n000.png,mass|edema\n001.png,No Finding\n002.png,mass\n")
    found = cohort(tmp_path / "data", more_labels=file)
    assert found.classes == ["edema", "mass"] and found.marks(found.cases[:4]).tolist() == [
        [1, 1],
        [0, 0],
        [0, 1],
        [-1, -1],
    ]
    file.write_text("image,label\n000.png,a\n001.png,b\n002.png,unknown\n003.png,other\n")
    with refused("may mean that a case has no label"):
        cohort(tmp_path / "data", more_labels=file)
    found = cohort(tmp_path / "data", more_labels=file, classes={"unknown": "unlabeled", "other": None})
    assert list(labels_of(found).values()) == ["a", "b", "", "", "", ""] and found.counts()["unused"] == 1
    file.write_text("image,label\n000.png,a\n")
    with refused("first.csv", "give 1 classes"):
        cohort(tmp_path / "data", more_labels=file)


def test_folders_that_are_not_classes_have_a_remedy(tmp_path):
    data = class_folders(tmp_path / "data", {"north": 3, "south": 3})
    with refused("--classes \"{'north': 'unlabeled', 'south': 'unlabeled'}\""):
        monai_dtsc.suggest(data, 2, tmp_path / "next.csv", **SMALL)
    keys = {"classes": {"north": "unlabeled", "south": "unlabeled"}}
    assert len(monai_dtsc.suggest(data, 99, tmp_path / "next.csv", **keys, **SMALL)) == 6
    fill_in(tmp_path / "next.csv")
    assert cohort(data, more_labels=tmp_path / "next.csv", **keys).classes == ["across", "down"]


def test_a_dropped_folder_stays_out_when_the_other_is_no_class(tmp_path):
    data = class_folders(tmp_path / "data", {"scans": 3, "scouts": 3})
    asked = monai_dtsc.suggest(data, 9, tmp_path / "next.csv", classes={"scouts": None}, **SMALL)
    assert sorted(asked["image"]) == ["scans/001.png", "scans/002.png", "scans/003.png"]


def test_nothing_is_written_inside_the_data(tmp_path, monkeypatch):
    add_scans(tmp_path, range(3))
    monkeypatch.chdir(tmp_path)
    with refused("never written to", "--out"):
        monai_dtsc.suggest(".", **SMALL)
    assert len(list(tmp_path.iterdir())) == 3
