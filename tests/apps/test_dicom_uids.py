"""predictions.csv names DICOM cases by their UIDs."""

import numpy as np
import pandas as pd

import monai_dtsc
from monai_dtsc.io.cases import uids_of
from monai_dtsc.io.scan import Source
from tests.making import dicom, infer, refused, save, stripes, table, train

UIDS = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]


def tags(number):
    return {name: f"1.{place}.{number}0" for place, name in enumerate(UIDS, 1)}


def test_dicom_cases_have_their_uids_even_where_they_fail(run, tmp_path):
    dicom(tmp_path / "new" / "a.dcm", stripes(1), **tags(1))
    dicom(tmp_path / "new" / "b.dcm", stripes(2), **tags(2), PixelData=b"\0\0")
    save(tmp_path / "new" / "c.png", stripes(3))
    for _ in range(2):  # the second call knows the table for its own, and replaces it
        with refused("b.dcm"):
            infer(tmp_path / "out", model_dir=run, dataset_dir=tmp_path / "new")
    rows = table(tmp_path / "out" / "predictions.csv")
    assert rows[UIDS].to_dict("records") == [tags(1), tags(2), dict.fromkeys(UIDS, "")]
    assert not set(UIDS) & set(monai_dtsc.load_model(run).predict(tmp_path / "new" / "c.png"))


def test_a_series_is_no_one_instance_and_several_sequences_are_no_one_series():
    series = Source(("a", "b"))
    cases = pd.DataFrame({"tags": [tags(1), tags(2)], "sources": [(series,), (series, series)]})
    assert np.array_equal(uids_of(cases), [["1.1.10", "1.2.10", ""], ["1.1.20", "", ""]])


def test_the_predictions_of_a_run_have_them_too(tmp_path):
    for number in range(1, 13):
        dicom(tmp_path / "data" / "ab"[number % 2] / f"{number}.dcm", stripes(number), **tags(number))
    rows = table(train(tmp_path / "run", dataset_dir=tmp_path / "data", max_steps=1) / "predictions.csv")
    assert len(rows) and rows[UIDS].to_dict("records") == [tags(image[2:-4]) for image in rows["image"]]
