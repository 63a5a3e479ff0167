"""Generated stand-ins in the layouts of public chest X-ray sets train from the commands in the manual."""

import re
import shlex

import pandas as pd
import pytest
from fire.parser import DefaultParseValue

from tests.making import ROOT, cohort, dicom, labels_of, metrics, save, stripes, train

PATIENTS = 16
# No Finding, Edema, Pleural Effusion and Support Devices, as a labeller of reports gives them.
REPORTS = [("1.0", "", "", "1.0"), ("", "1.0", "-1.0", ""), ("", "0.0", "1.0", ""), ("1.0", "", "", "")]
REPORTED = ["No Finding", "Edema", "Pleural Effusion", "Support Devices"]
FROM_REPORTS = ["Support Devices", "Edema|?Pleural Effusion", "Pleural Effusion", "No Finding"]


def write(path, columns, rows, index=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows, columns=columns).to_csv(path, index=index)


def chexpert(root):
    rows, wanted = {"train": [], "valid": []}, {}
    for k in range(PATIENTS):
        side = "train" if k < 12 else "valid"
        for place, view in enumerate(("Frontal", "Lateral")):
            name = f"{side}/patient{k + 1:05d}/study1/view{place + 1}_{view.lower()}.jpg"
            save(root / name, stripes(2 * k + place))
            rows[side].append([f"CheXpert-v1.0-small/{name}", "Male", 40 + k, view, ("AP", "")[place], *REPORTS[k % 4]])
            if view == "Frontal":
                wanted[name] = FROM_REPORTS[k % 4]
    for side in rows:
        write(root / f"{side}.csv", ["Path", "Sex", "Age", "Frontal/Lateral", "AP/PA", *REPORTED], rows[side])
    return wanted, 4


def mimic(root):
    studies, images, sides, wanted = [], [], [], {}
    for k in range(PATIENTS):
        subject, study = 10000032 + 1000000 * (k % 2) + k // 2, 50414267 + k
        studies.append([subject, study, *REPORTS[k % 4]])
        for place, view in enumerate((("PA", "AP")[k % 2], ("LATERAL", "LL", "")[k % 3])):
            image = f"02aa80{k:02x}-bde0afd{place}"
            name = f"files/p{str(subject)[:2]}/p{subject}/s{study}/{image}.jpg"
            save(root / name, stripes(2 * k + place))
            images.append([image, subject, study, "CHEST (PA AND LAT)", view, 3056])
            sides.append([image, study, subject, ("train", "train", "validate", "test")[k // 4]])
            if not place:
                wanted[name] = FROM_REPORTS[k % 4]
    about = ["PerformedProcedureStepDescription", "ViewPosition", "Rows"]
    write(root / "mimic-cxr-2.0.0-chexpert.csv.gz", ["subject_id", "study_id", *REPORTED], studies)
    write(root / "mimic-cxr-2.0.0-metadata.csv.gz", ["dicom_id", "subject_id", "study_id", *about], images)
    write(root / "mimic-cxr-2.0.0-split.csv.gz", ["dicom_id", "study_id", "subject_id", "split"], sides)
    return wanted, 4


def vindr(root):
    """Three readers see each training image, and the third always finds a nodule."""
    marks, boxes, tested, wanted = [], [], [], {}
    for k in range(PATIENTS):
        image, finding = f"{k * 7919:08x}c13e7a5f", ("Cardiomegaly", "Other diseases", "No finding")[k % 3]
        name = f"{'train' if k < 12 else 'test'}/{image}.dicom"
        dicom(root / name, stripes(k))
        wanted[name] = finding.replace("finding", "Finding")
        row = [int(k % 3 == 0), 0, int(k % 3 == 1), int(k % 3 == 2)]
        if k < 12:
            marks += [[image, "R8", *row], [image, "R9", *row], [image, "R10", 0, 1, 0, 0]]
            boxes += [[image, finding, k % 3, reader, x] for reader, x in (("R8", 10), ("R8", 90), ("R9", 12))]
            boxes.append([image, "Nodule/Mass", 8, "R10", 40])
        else:
            tested.append([image, *row])
    first, folder = ["Cardiomegaly", "Nodule/Mass"], root / "annotations"
    write(folder / "image_labels_train.csv", ["image_id", "rad_id", *first, "Other diseases", "No finding"], marks)
    write(folder / "image_labels_test.csv", ["image_id", *first, "Other disease", "No finding"], tested)
    write(root / "train.csv", ["image_id", "class_name", "class_id", "rad_id", "x_min"], boxes)
    return wanted, 4


def vindr_on_kaggle(root):
    return {name: label if name.startswith("train") else "" for name, label in vindr(root)[0].items()}, 3


def padchest(root):
    cells = ["['normal']", "['cardiomegaly', ' pleural effusion']", "['pleural effusion', '']", "", "['exclude']"]
    cells.append("['unchanged']")
    labels = ["No Finding", "cardiomegaly|pleural effusion", "pleural effusion", "", None, ""]
    rows, wanted = [], {}
    for k in range(PATIENTS + 2):
        for place, view in enumerate((("PA", "AP", "AP_horizontal")[k % 3], "L")):
            study = f"2168401113669640135901404767220130{k:02d}"
            image = f"{study}_02-094-10{place}.png"
            save(root / str(k % 2) / image, stripes(2 * k + place).astype("u2") * 200)
            rows.append([image, k % 2, study, f"8399{k:02d}", view, "No", "sin hallazg", "Physician", cells[k % 6]])
            if not place and labels[k % 6] is not None:
                wanted[f"{k % 2}/{image}"] = labels[k % 6]
    columns = [
        "ImageID",
        "ImageDir",
        "StudyID",
        "PatientID",
        "Projection",
        "Pediatric",
        "Report",
        "MethodLabel",
        "Labels",
    ]
    write(root / "PADCHEST_chest_x_ray_images_labels_160K_01.02.19.csv", columns, rows, index=True)
    return wanted, 3


# Each maker returns the label of each case that is to be used, and the number of test cases.
SETS = {
    "CheXpert": chexpert,
    "MIMIC-CXR-JPG": mimic,
    "VinDr-CXR, from PhysioNet": vindr,
    "VinDr-CXR, from Kaggle": vindr_on_kaggle,
    "PadChest": padchest,
}


@pytest.mark.parametrize("name", SETS)
def test_a_public_set_trains_from_the_manuals_command(name, tmp_path):
    wanted, tested = SETS[name](tmp_path / "data")
    command = re.search(rf"^\| {name} \| `TRAIN (.*)` \|$", (ROOT / "docs" / "data.md").read_text(), re.MULTILINE)[1]
    words = [word.replace("DATA", str(tmp_path / "data")) for word in shlex.split(command)]
    keys = {key[2:]: DefaultParseValue(value) for key, value in zip(words[::2], words[1::2], strict=True)}
    assert labels_of(cohort(tmp_path / "data", 32, **keys)) == wanted
    train(tmp_path / "run", "chestxray14", method="supervised", max_steps=2, **keys)
    assert metrics(tmp_path / "run")["counts"]["labeled_test"] == tested
