import shutil

import numpy as np
import pandas as pd
import pytest

from monai_dtsc.apps.scaffold import read_bundle
from monai_dtsc.data.discover.patients import patient_in_name
from tests.making import REAL, class_folders, cohort, dicom, needs_real_data, refused, save, stripes, with_table


def write(root, rows, header="image,label,patient,split"):
    return with_table(root, "\n".join([header, *(f"{k:03d}.png,{row}" for k, row in enumerate(rows))]), len(rows))


def sides_of_patients(cases):
    return cases[cases["split"] != "unused"].groupby("patient")["split"].nunique()


@pytest.mark.parametrize("seed", range(4))
def test_no_patient_or_picture_is_on_two_sides(seed, tmp_path):
    random = np.random.default_rng(seed)
    write(tmp_path, [f"{random.choice(['a', 'b', 'c', ''])},p{random.integers(50)}," for _ in range(120)])
    for k in range(5):
        shutil.copy(tmp_path / f"{k:03d}.png", tmp_path / f"{k + 100:03d}.png")
    found = cohort(tmp_path, split_seed=seed, label_fraction=0.5)
    used = found.cases[found.cases["split"] != "unused"]
    assert sides_of_patients(used).max() == used.groupby("content")["split"].nunique().max() == 1
    assert set(used["split"]) == {"train", "val", "test"} and sum(found.counts().values()) == 120


def test_split_is_stratified_and_fractions_are_nested(tmp_path):
    write(tmp_path, [f"{'a' if k < 80 else 'b'},p{k}," for k in range(100)])
    assert cohort(tmp_path).by_class().iloc[:2].to_numpy().tolist() == [[56, 8, 16], [14, 2, 4]]
    few, more, other = (
        cohort(tmp_path, label_fraction=f, val_fraction=0.5, seed=s) for f, s in ((0.25, 0), (0.5, 0), (0.5, 1))
    )
    assert more.by_class().iloc[:2].to_numpy().tolist() == [[28, 4, 16], [7, 1, 4]]
    assert (
        set(few.side("train", True).index) < set(more.side("train", True).index) != set(other.side("train", True).index)
    )
    assert list(more.cases["split"]) == list(other.cases["split"])


def test_a_given_split_that_leaks_is_refused_or_marked(tmp_path):
    write(tmp_path, [f"{'ab'[k % 2]},p{k % 11},{'test' if k > 8 else 'train'}" for k in range(12)])
    with refused("000.png (train)", "011.png (test)", "--resplit true"):
        cohort(tmp_path)
    assert cohort(tmp_path, allow_leaks="true").table()["leaky"].all()
    assert sides_of_patients(cohort(tmp_path, resplit=True).cases).max() == 1


def test_identical_pixels_in_another_format_are_a_leak(tmp_path):
    class_folders(tmp_path, {"train/a": 3, "train/b": 3, "test/a": 1})
    save(tmp_path / "test" / "b" / "copy.tif", stripes(4, True).astype("u2") * 257)
    with refused("identical", "copy.tif"):
        cohort(tmp_path)


def test_a_held_out_patient_supplies_no_unlabelled_image(tmp_path):
    write(tmp_path, ["a,1,train", "b,2,train", "a,3,test", "b,4,val", ",3,train", ",4,", ",5,"])
    assert list(cohort(tmp_path).cases["split"][4:]) == ["unused", "unused", "train"]


@pytest.mark.parametrize("ids", [["same"] * 8, ["Anonymous"] * 4 + [""] * 4])
def test_a_blank_or_constant_id_is_no_id(ids, tmp_path):
    for k, patient in enumerate(ids):
        dicom(tmp_path / "ab"[k % 2] / f"{k}.dcm", stripes(k), PatientID=patient)
    found = cohort(tmp_path)
    assert found.cases["group"].nunique() == 8 and "unverified" in found.summary()


@pytest.mark.parametrize(
    ("path", "pattern", "patient"),
    [
        ("AD/sub-07/ses-2/anat/sub-07_T1w.nii.gz", None, "sub-07"),
        ("ADNI_002_S_0295_MR_MPR.nii", None, "002_S_0295"),
        ("OAS1_0001_MR2_mpr-1_100.jpg", None, "OAS1_0001"),
        ("chest_xray/test/PNEUMONIA/person1_virus_6.jpeg", None, "test-virus-1"),
        ("a/case12_left.png", r"case(\d+)", "12"),
        ("a/subway-1.png", None, ""),
    ],
)
def test_patients_in_names(path, pattern, patient):
    assert patient_in_name(path, pattern) == patient


def test_near_copies_stay_together_without_ids(tmp_path):
    for k in range(60):
        noisy = stripes(k // 3) + np.random.default_rng(k + 99).normal(0, 5, (32, 32))
        save(tmp_path / "ab"[k // 3 % 2] / f"{k}.png", noisy.clip(0, 255).astype("u1"))
    cases = cohort(tmp_path).cases
    assert sides_of_patients(cases.assign(patient=cases["image"].str[2:-4].astype(int) // 3)).max() == 1
    assert cases["group"].nunique() == 20


@pytest.mark.parametrize("keys", [{"folds": 4}, {"fold_column": "site"}])
def test_folds_score_each_labelled_patient_once(keys, tmp_path):
    write(tmp_path, [f"{'ab'[k // 2 % 2]},p{k // 2},s{k // 12}" for k in range(48)], "image,label,patient,site")
    scored = []
    for fold in range(4):
        found = cohort(tmp_path, fold=fold, **keys)
        assert sides_of_patients(found.cases).max() == 1 and len(found.side("val"))
        scored += list(found.side("test")["image"])
    assert sorted(scored) == sorted(found.cases["image"])


def test_mismatch_draws_the_papers_ratios(tmp_path):
    write(
        tmp_path,
        [f"{name},p{name}{k},train" for name, count in zip("abcd", (20, 8, 12, 9), strict=True) for k in range(count)],
    )
    found = cohort(tmp_path, mismatch="DM-3311", mismatch_classes=list("dcba"), val_size=0, test_size=0)
    assert found.by_class()["train"][:4].tolist() == [6, 6, 2, 2]
    assert found.side("train", False)["patient"].str[1].value_counts().sort_index().tolist() == [2, 2, 6, 6]


@needs_real_data
def test_real_brain_slices_are_regrouped_by_subject():
    with refused("near-copies", "--resplit true"):
        cohort(REAL / "alzheimer")
    cases = cohort(REAL / "alzheimer", resplit=True).cases
    subjects = pd.read_csv(REAL / "alzheimer" / "subjects.csv").set_index("image")["patient"]
    assert (sides_of_patients(cases.assign(patient=cases["image"].map(subjects))) > 1).sum() <= 2


@needs_real_data
def test_real_pneumonia_download_gives_three_classes_and_its_patients(tmp_path):
    for side in ("train", "test"):
        (tmp_path / side).symlink_to(REAL / "pneumonia" / side)
    cases = cohort(tmp_path, label_pattern=read_bundle("pneumonia")["label_pattern"]).cases.set_index("image")
    truth = pd.read_csv(REAL / "pneumonia" / "labels.csv").set_index("image").loc[cases.index]
    assert cases[["label", "patient"]].to_numpy().tolist() == truth[["label", "patient"]].to_numpy().tolist()
    nameless = cohort(tmp_path, patient_pattern=r"(person1)_virus_6\.").cases
    assert nameless["group"].value_counts().max() <= 5
