import json

import nibabel
import numpy as np
import pandas as pd
import pytest

from tests.making import (
    REAL,
    class_folders,
    cohort,
    dicom,
    labels_of,
    needs_real_data,
    refused,
    save,
    stripes,
    with_table,
)

ROWS = [(f"{k:03d}.png", ("bénin", "NA")[k % 2], f"{k // 2:03d}") for k in range(12)]


def text(separator=",", header=("image", "label", "patient"), rows=ROWS):
    return "".join(separator.join(row) + "\n" for row in (header, *rows))


FORMS = {
    "clean": text(),
    "semicolons": text(";"),
    "tabs in UTF-16": text("\t").encode("utf-16"),
    "byte-order mark": text().encode("utf-8-sig"),
    "Windows": text(";").replace("\n", "\r\n").encode("cp1252"),
    "other names": text(header=("File Name", "DIAGNOSIS", "Patient ID")),
    "spaces": text(" , "),
    "empty rows": text().replace("\n", "\n,,\n\n"),
    "title": "Labels, exported in May\n\n" + text(),
    "padded title": "Image;;\n" + text(";"),
    "no endings": text().replace(".png", ""),
    "letter case": text().replace("004.png,bénin", "004.PNG,Bénin"),
    "backslashes": text().replace("\n0", "\n.\\0"),
    "index column": text(header=("", "image", "label", "patient"), rows=[(str(k), *row) for k, row in enumerate(ROWS)]),
    "a row twice": text(rows=[*ROWS, ROWS[0]]),
}


@pytest.mark.parametrize("form", [*FORMS, "Excel"])
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    with_table(tmp_path, FORMS.get(form, ""), name="labels.xlsx" if form == "Excel" else "labels.csv")
    if form == "Excel":
        pd.DataFrame(ROWS, columns=["image", "label", "patient"]).to_excel(
            tmp_path / "labels.xlsx", index=False, startrow=2
        )
    assert list(map(tuple, cohort(tmp_path).cases[["image", "label", "patient"]].to_numpy())) == ROWS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (text(rows=[*ROWS, ("000.png", "NA", "000")]), ["rows 2 and 14", "000.png"]),
        (
            text(rows=[*ROWS, ("gone.png", "NA", "7"), ("lost.png", "NA", "8")]),
            ["gone.png", "row 14", "lost.png", "skip_unreadable"],
        ),
        (text(header=("image", "class", "diagnosis")), ["class and diagnosis", "label_column"]),
        (text(header=("image", "grade", "patient")), ["grade", "label_column"]),
        (text(header=("image", "label", "pat_no")), ["pat_no", "patient_column"]),
        (text(header=("image", "label", "split")), ["row 2", "'000'"]),
        (text(header=ROWS[0]), ["header", "image_column"]),
        (text(rows=[*ROWS, ("1", "2", "3", "4")]), ["row 14", "more cells"]),
        (text(rows=[*ROWS[1:], ("000.png", "NA; bénin", "000")]), ["'NA; bénin'", "label_separator"]),
        ("", ["empty"]),
    ],
)
def test_a_doubtful_table_is_a_message(content, words, tmp_path):
    with refused(*words):
        cohort(with_table(tmp_path, content))


def test_keys_name_columns_and_merge_or_drop_classes(tmp_path):
    with_table(
        tmp_path,
        text(header=("pic", "grade", "who"), rows=[(row[0], "abcd"[k % 4], row[2]) for k, row in enumerate(ROWS)]),
    )
    keys = {"image_column": "pic", "label_column": "Grade", "patient_column": "who"}
    found = cohort(tmp_path, classes={"b": "a", "d": None}, **keys)
    assert found.classes == ["a", "c"] and found.counts()["unused"] == 3 and len(found.table()) == 12
    assert (
        cohort(tmp_path, classes={"c": "null", "d": "unlabeled"}, **keys).cases["label"].tolist() == ["a", "b", ""] * 3
    )
    with refused("'e'"):
        cohort(tmp_path, classes={"e": "a"}, **keys)


def test_unlisted_and_empty_are_unlabelled_but_never_from_a_test_folder(tmp_path):
    with_table(tmp_path, text(rows=[*ROWS[:8], ("008.png", "", "x")]))
    save(tmp_path / "test" / "extra.png", stripes(99))
    found = cohort(tmp_path)
    assert set(found.side("train", False)["image"]) == {"008.png", "009.png", "010.png", "011.png"}
    assert sum(found.counts().values()) == 13


def test_class_folders_ignore_wrappers_and_stray_files(tmp_path):
    class_folders(tmp_path / "download", {"Train/a": 4, "Train/b": 4, "valid/a": 1, "test/b": 2, "unlabeled": 3})
    for name in (".DS_Store", "Thumbs.db", "README", "__MACOSX/a/1.png", "download/Train/a/._1.png", "DICOMDIR"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("stray")
    found = cohort(tmp_path)
    assert found.classes == ["a", "b"] and list(found.counts().values()) == [8, 1, 2, 3, 0]


def test_folders_that_are_not_classes_do_not_override_a_table(tmp_path):
    class_folders(tmp_path, {"images_001": 4, "images_002": 4})
    content = "Image Index,Finding Labels\n" + "".join(
        f"{k:03d}.png,{('Mass|Edema', 'No Finding')[k % 2]}\n" for k in range(1, 9)
    )
    (tmp_path / "mine.csv").write_text(content)
    with refused("mine.csv", "--labels"):
        cohort(tmp_path)
    (tmp_path / "mine.csv").rename(tmp_path / "Data_Entry_2017.csv")
    assert cohort(tmp_path).classes == ["Edema", "Mass"]


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    for site in "ab":
        save(tmp_path / site / "x.png", stripes(ord(site)))
    with refused("a/x.png", "b/x.png"):
        cohort(with_table(tmp_path, text(rows=[*ROWS, ("x", "NA", "9")])))


def test_a_column_for_each_class(tmp_path):
    rows = "".join(f"{k:03d};{('1,0;0,0', '0;1e0', 'No;TRUE', ';')[k % 4]}\n" for k in range(12))
    assert list(cohort(with_table(tmp_path, "image;MEL;NV\n" + rows)).cases["label"]) == ["MEL", "NV", "NV", ""] * 3
    with refused("row 2", "MEL is 'ask'"):
        cohort(with_table(tmp_path, "image;MEL;NV\n" + rows.replace("1,0", "ask", 1)))


def test_findings_in_columns_may_be_partly_known(tmp_path):
    with_table(tmp_path, "image,mass,edema\n000,1,1\n001,0,\n002,,\n003,0,0\n004,-1,1\n", count=5)
    with refused("multi_label"):
        cohort(tmp_path)
    found = cohort(tmp_path, multi_label=True, blank="unknown", test_size=0, val_size=0)
    assert found.classes == ["edema", "mass"]
    assert found.marks(found.cases).tolist() == [[1, 1], [-1, 0], [-1, -1], [0, 0], [1, -1]]


def test_a_table_keyed_by_accession_covers_several_images(tmp_path):
    for k in range(8):
        dicom(tmp_path / f"IM{k}", stripes(k), AccessionNumber=f"00{k // 2}", PatientID=f"p{k // 2}")
    (tmp_path / "labels.csv").write_text("Accession Number,label\n000,a\n001,b\n002,a\n")
    assert list(cohort(tmp_path).cases["label"]) == ["a", "a", "b", "b", "a", "a", "", ""]
    (tmp_path / "labels.csv").write_text("Accession Number,label\n000,a\n001,b\n9,a\n")
    with refused("AccessionNumber of no image", "row 4"):
        cohort(tmp_path)


def test_mixed_views_are_refused_until_filtered(tmp_path):
    for k in range(8):
        dicom(tmp_path / "ab"[k % 2] / f"{k}.dcm", stripes(k), ViewPosition=["PA", "AP", "LL", "PA"][k // 2])
    save(tmp_path / "a" / "0_mask.png", stripes(9))
    with refused("mask", "exclude"):
        cohort(tmp_path)
    with refused("view", "LL 2"):
        cohort(tmp_path, exclude="*_mask*")
    assert len(cohort(tmp_path, include=["ViewPosition=PA", "viewposition=ap"]).cases) == 6


def test_views_are_told_from_names_too(tmp_path):
    for k in range(8):
        save(tmp_path / "ab"[k % 2] / f"{k}_{'lateral' if k > 5 else 'frontal'}.png", stripes(k))
    with refused("LATERAL 2", "6_lateral.png"):
        cohort(tmp_path)


def write_visits(root):
    for k in range(4):
        for sequence, size in (("T1w", 8), ("FLAIR", 4)):
            values = np.random.default_rng([k, size]).random((size,) * 3).astype("f")
            (folder := root / f"sub-{k:02d}" / "anat").mkdir(parents=True, exist_ok=True)
            nibabel.save(
                nibabel.Nifti1Image(values, np.diag([8 / size] * 3 + [1])), folder / f"sub-{k:02d}_{sequence}.nii.gz"
            )


def test_sequences_of_a_visit_become_channels(tmp_path):
    write_visits(tmp_path)
    (tmp_path / "participants.tsv").write_text(
        "participant_id\tdiagnosis\n" + "".join(f"sub-{k:02d}\t{'ab'[k % 2]}\n" for k in range(4))
    )
    with refused("sequence", "flair 4"):
        cohort(tmp_path)
    found = cohort(tmp_path, 8, sequences=["*_T1w*", "*_FLAIR*"])
    assert found.dataset(found.cases)[0]["image"].shape == (2, 8, 8, 8) and list(found.cases["label"]) == list("abab")
    (tmp_path / "sub-03" / "anat" / "sub-03_FLAIR.nii.gz").unlink()
    with refused("sub-03_T1w", "does not have each"):
        cohort(tmp_path, 8, sequences=["*_T1w*", "*_FLAIR*"])


def test_decathlon_datalist(tmp_path):
    write_visits(tmp_path)
    entries = [
        {"image": [f"./sub-{k:02d}/anat/sub-{k:02d}_{s}.nii.gz" for s in ("T1w", "FLAIR")], "label": k % 2}
        for k in range(4)
    ]
    (tmp_path / "dataset.json").write_text(
        json.dumps({"labels": {"0": "no", "1": "yes"}, "training": entries[:2], "test": entries[2:]})
    )
    found = cohort(tmp_path, 8)
    assert found.cases[["label", "split"]].to_numpy().tolist() == [
        ["no", "train"],
        ["yes", "train"],
        ["no", "test"],
        ["yes", "test"],
    ]
    assert found.preprocess.channels == 2 and "T1w" in found.cases["sources"][0][0].files[0]


def test_medmnist(tmp_path):
    arrays = {}
    for place, side in enumerate(("train", "val", "test")):
        arrays |= {
            f"{side}_images": np.stack([stripes(4 * place + k) for k in range(4)]),
            f"{side}_labels": [[0], [1], [1], [0]],
        }
    np.savez(tmp_path / "tinymnist.npz", **arrays)
    found = cohort(tmp_path / "tinymnist.npz")
    assert labels_of(found)["val/000002"] == "1" and list(found.counts().values()) == [4, 4, 4, 0, 0]


@needs_real_data
@pytest.mark.parametrize(("name", "classes"), [("ISIC_2019_Training_GroundTruth.csv", 8), ("HAM10000_metadata.csv", 7)])
def test_published_skin_tables(name, classes):
    from monai_dtsc.data.catalog import read_catalog
    from monai_dtsc.data.settings import ReadSettings

    cases = read_catalog(ReadSettings(dataset_dir=REAL / "skin", labels=REAL / "skin" / name)).cases.set_index("image")
    truth = pd.read_csv(REAL / "skin" / "labels.csv").set_index("image").loc[cases.index]
    assert cases["label"].nunique() == classes and list(cases["patient"]) == list(truth["patient"])
    assert list(cases["label"].str.upper() == "MEL") == list(truth["label"] == "MEL")
