import hashlib

import numpy as np
import pandas as pd
import pytest

from monai_dtsc.apps.cli import main
from monai_dtsc.data.discover.patients import canonical_id
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.splits.likely_patients import likely_patients
from tests.making import class_folders, cohort, refused, save, stripes, with_table

PATIENT, SHOT = np.divmod(np.arange(72), 3)
LABELS = ["ab"[patient // 12] for patient in PATIENT]
NAMES = [first + last for first in ("an", "bo", "ki", "le") for last in ("m", "na", "rt", "ss", "ve", "x")]


def grouped(images, labels=LABELS, columns=None, split="", patient="", **keys):
    """The sets of cases that are taken for one patient."""
    cases = pd.DataFrame({"image": images, "label": labels, "split": split, "patient": patient, "listed": patient})
    cases = cases.assign(**{f"column:{name}": list(map(str, cells)) for name, cells in (columns or {}).items()})
    found = likely_patients(cases.assign(named="").astype(object), ReadSettings(**keys))
    return sorted(list(rows) for name, rows in found.groupby(found).groups.items() if name)


def paths(form):
    return [
        form.format(
            p=p,
            s=s,
            n=n,
            label=LABELS[n],
            within=n % 36,
            name=NAMES[p],
            view=("left", "right", "lateral")[s],
            letter="abc"[s],
            twelve=n % 12,
            town=NAMES[n % 12],
            hash=hashlib.sha1(bytes([n])).hexdigest(),
            shard=hashlib.sha1(bytes([n])).hexdigest()[0],
            decade=10 + p // 2,
        )
        for n, (p, s) in enumerate(zip(PATIENT, SHOT, strict=True))
    ]


BY_PATIENT = np.arange(72).reshape(24, 3).tolist()


@pytest.mark.parametrize(
    "spellings", [["00012", "12", "12.0", " 12 ", "'012", "１２"], ["P 01", "P01", "p-1", "P_001"], ["1,234", "1234"]]
)
def test_spellings_of_one_id_are_one(spellings):
    assert len(set(map(canonical_id, spellings))) == 1


def test_different_ids_stay_different():
    ids = ["1-23", "12-3", "123", "120", "12", "12.5", "P12", "Q12", "12a", "0", "李1", "王1"]
    assert len(set(map(canonical_id, ids))) == len(ids)


def test_a_patient_spelled_in_two_ways_is_a_leak(tmp_path):
    rows = ["a,00012,train", "b,13,train", "a,12.0,test", "b,14,test"]
    with_table(tmp_path, "\n".join(["image,label,patient,split", *(f"00{k}.png,{r}" for k, r in enumerate(rows))]), 4)
    with refused("000.png (train)", "002.png (test)"):
        cohort(tmp_path)


@pytest.mark.parametrize(
    "form",
    [
        "patient{p:03}/study{s}/shot.png",
        "images/{n}_Subject-{p}.png",
        "data/{label}/{name}/{s}.png",
        "site{twelve}/{p:04}/{n}.png",
        "visit{s}/{p}.png",
        "{view}/{p}.png",
        "{p}_visit{s}/shot.png",
        "p{decade}/p{decade}0000{p:02}/s{n}/{hash}.jpg",
        "{label}/{p}_{view}.jpeg",
        "{view}_{p}.png",
        "{p}{letter}.png",
        "{name}_{s}.png",
        "{p:08}_{s:03}.png",
        "SOB_B_A-14-225{p:02}AB-40-00{s}.png",
        "{town}_99{p:03}_{s}.nii.gz",
        "{p} ({s}).png",
    ],
)
def test_paths_that_group_cases_as_patients_would(form):
    assert grouped(paths(form)) == BY_PATIENT
    assert grouped(paths(form), patient_pattern="none") == []


@pytest.mark.parametrize(
    "form",
    [
        "{label}/{within:03}.png",
        "{label}/img_{within}.png",
        "{label}_{within}.png",
        "site_{twelve}/{n}.png",
        "images_{twelve:03}/images/{n}.png",
        "batch{twelve}_{n}.png",
        "scanner {letter}/{n}.png",
        "{letter}/{n}.png",
        "{town}_{n:04}.nii",
        "2021-03-{decade}/{n}.png",
        "202103{decade}_{n}.png",
        "{hash}.png",
        "{shard}/{hash}.png",
        "1.2.276.0.7230010.{twelve}.{n}.dcm",
    ],
)
def test_paths_that_name_no_patient(form):
    assert grouped(paths(form)) == []


def test_a_start_that_many_names_share_is_no_patient_among_those_that_are():
    images = paths("IM_{n}.png")[:36] + paths("{p}_{view}.png")[36:]
    assert grouped(images) == BY_PATIENT[12:]


def test_class_folders_beside_a_table_are_not_patients():
    assert grouped(paths("{town}/{n}.png"), [f"class {n % 12}" for n in range(72)]) == []


@pytest.mark.parametrize("form", ["{side}/{p}_{s}.png", "{side}/patient{p}_{s}.png"])
def test_numbers_that_restart_on_each_side_are_other_patients(form):
    sides = ["train" if patient < 16 else "test" for patient in PATIENT]
    images = [form.format(side=side, p=p % 16, s=s) for side, p, s in zip(sides, PATIENT, SHOT, strict=True)]
    assert grouped(images, split=sides) == BY_PATIENT


@pytest.mark.parametrize("name", ["donor", "hospital number", "Akte", "who"])
@pytest.mark.parametrize("cells", [PATIENT, [f"X{p:03}" for p in PATIENT], [NAMES[p] for p in PATIENT]])
def test_an_id_column_under_another_name_is_found_among_the_others(name, cells):
    random = np.random.default_rng(0)
    others = {
        "Alter": random.integers(20, 60, 72),
        "Patient Age": 30 + PATIENT // 2,
        "sex": PATIENT % 2,
        "site_id": PATIENT // 2,
        "ScannerID": [f"S{p // 2:02}" for p in PATIENT],
        "Schicht": np.arange(72) % 12,
        "row": range(72),
    }
    assert grouped(paths("{n}.png"), columns=others | {name: cells}) == BY_PATIENT
    assert grouped(paths("{n}.png"), columns={name: cells}, patient_column="none") == []


def test_a_measurement_does_not_get_a_given_split_refused():
    columns = {"Alter": np.random.default_rng(0).integers(20, 60, 72)}
    assert grouped(paths("{n}.png"), columns=columns, split=["train", "test"] * 36) == []


def test_given_ids_win_and_take_in_the_cases_without_one():
    assert grouped(paths("{p}/{s}.png"), patient=list(map(str, range(72)))) == []
    assert grouped(paths("{p}/{s}.png"), patient=["", *map(str, PATIENT[1:])]) == [[0, 1, 2]]


def test_patient_folders_beside_a_table_stay_on_one_side(tmp_path, log):
    images = paths("patient{p:03}/study{s}/shot.png")
    for seed, image in enumerate(images):
        save(tmp_path / image, stripes(seed))
    table = pd.DataFrame({"image": images, "label": LABELS})
    table.to_csv(tmp_path / "labels.csv", index=False)
    cases = cohort(tmp_path).cases
    assert cases.groupby(cases["image"].str[:10])["split"].nunique().max() == 1 and cases["split"].nunique() == 3
    assert "24 groups that hold 72 cases" in log.text

    table.assign(split=["train", "train", "test"] * 24).to_csv(tmp_path / "labels.csv", index=False)
    with refused("likely patients", "--patient_pattern none --patient_column none"):
        cohort(tmp_path)
    assert len(cohort(tmp_path, patient_pattern="none", patient_column="none").side("test")) == 24


def test_check_cannot_tell_of_leaks_without_ids(tmp_path, log):
    data = class_folders(tmp_path / "data", {"a": 6, "b": 6})
    words = ["check", str(data), "--sheet", str(tmp_path / "sheet.png"), "--image_size", "16"]
    assert main(words) == 0 and "Leaks: cannot tell" in log.text and "none found" not in log.text
    assert main([*words, "--patient_pattern", r"(\d+)\.png"]) == 0 and "Leaks: none found" in log.text
