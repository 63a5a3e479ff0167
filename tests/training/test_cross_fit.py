from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import monai_dtsc
from monai_dtsc.data.splits import split
from monai_dtsc.model.migrations import read_metrics
from monai_dtsc.tasks import MultiLabel
from monai_dtsc.training.cross_fit import Folds, allow_for_the_final_model
from monai_dtsc.training.pipeline import Pipeline
from tests.apps.test_resume import identical, interrupt
from tests.making import class_folders, cohort, infer, metrics, refused, table, train, weights, with_table

KEYS = {"cross_fit": None, "method": "dtsc_plus", "max_steps": 8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """60 labels of 30 patients, a fifth of them ill, and 40 unlabelled cases."""
    folder = tmp_path_factory.mktemp("visits")
    numbers = [n for n in range(200) if n % 2 == 0][:48] + [n for n in range(200) if n % 2][:12]
    rows = [f"{n:03d}.png,{'ill' if n % 2 else 'well'},p{place // 2}" for place, n in enumerate(numbers)]
    with_table(folder, "\n".join(["image,label,patient", *rows]), 100)
    return folder


@pytest.fixture(scope="module")
def fitted(data, tmp_path_factory):
    keys = KEYS | {"max_steps": 80, "labeled_batch": 8, "learning_rate": 0.003}
    return train(tmp_path_factory.mktemp("fitted"), dataset_dir=data, **keys)


def test_every_label_trains_and_each_patient_is_held_out_once(fitted):
    found, rows, held_out = metrics(fitted), table(fitted / "split.csv"), table(fitted / "out_of_fold.csv")
    assert found["counts"] == {
        "labeled_train": 60,
        "labeled_val": 0,
        "labeled_test": 0,
        "unlabeled_train": 40,
        "unused": 0,
    }
    assert set(held_out["image"]) == set(rows["image"][rows["labeled"]]) and held_out["fold"].nunique() == 5
    assert held_out.groupby("patient")["fold"].nunique().max() == 1
    assert found["val"]["auc"] == pytest.approx(roc_auc_score(held_out["label"] == "ill", held_out["p_ill"]))
    assert (
        found["cross_validated"]
        and found["calibrated"]
        and found["test"] == found["val"]
        and not (fitted / "folds").exists()
    )
    assert found["test"]["cross_validated"] and read_metrics(fitted)["test"] is None  # so no page calls it a test
    report = " ".join((fitted / "report.html").read_text().split())
    assert "no separate test" in report and "The run read 60 labels" in report and "from 3 more patients" in report


def test_new_cases_get_the_datas_prevalence_and_few_flags(fitted, tmp_path):
    found = monai_dtsc.load_model(fitted).predict(class_folders(tmp_path, {"skipped": 300, "x": 20, "y": 80}) / "y")
    assert (found["prediction"] == "well").mean() > 0.9 and found["review"].mean() < 0.3
    assert table(fitted / "out_of_fold.csv")["p_ill"].mean() == pytest.approx(0.2, abs=0.03)


def test_inference_takes_an_operating_point_and_another_prevalence(fitted, data, tmp_path):
    usual = infer(tmp_path, model_dir=fitted, dataset_dir=data)
    moved = infer(tmp_path, model_dir=fitted, dataset_dir=data, positive="ill", prevalence=0.5)
    odds = [rows["p_ill"] / rows["p_well"] for rows in (usual, moved)]
    assert np.allclose(odds[1], 4 * odds[0], rtol=1e-4) and list(usual["possible"]) == list(moved["possible"])
    eager = infer(tmp_path, model_dir=fitted, dataset_dir=data, positive="ill", sensitivity=0.9999)
    assert (eager["prediction"] == "ill").sum() > (usual["prediction"] == "ill").sum()
    estimated = infer(tmp_path, model_dir=fitted, dataset_dir=data, prevalence="estimate")
    assert estimated["p_ill"].mean() == pytest.approx(0.5, abs=0.1)


def test_a_fold_never_trains_on_its_own_patients(data, tmp_path, monkeypatch):
    trained, train_fold = {}, Folds.train

    def watched(self, pipeline: Pipeline, *rest, **more):
        loaders = (pipeline.trainer.data_loader, pipeline.method.unlabeled_loader)
        trained[pipeline.stage.fold] = {slot for loader in loaders for slot in loader.dataset.slots}
        cases = pipeline.stage.cohort.cases
        held = cases["patient"][cases["cross_fold"] == pipeline.stage.fold]
        assert not trained[pipeline.stage.fold] & set(cases["slot"][cases["patient"].isin(held)])
        train_fold(self, pipeline, *rest, **more)

    monkeypatch.setattr(Folds, "train", watched)
    text = (data / "labels.csv").read_text() + "\n099.png,,p0\n098.png,,p1"  # unlabelled visits of labelled patients
    (tmp_path / "labels.csv").write_text(text)
    train(
        tmp_path / "run", dataset_dir=data, labels=tmp_path / "labels.csv", **KEYS | {"method": "dtsc", "max_steps": 2}
    )
    assert len(trained) == 5


def test_a_run_resumes_exactly_through_all_stages(data, tmp_path):
    keys = KEYS | {"dataset_dir": data, "fold_steps": 4}
    for step in (2, 3, 2, 6):  # twice in the first fold, in the second, and in the final stage
        interrupt(tmp_path / "cut", step, **keys)
    identical(train(tmp_path / "cut", **keys), train(tmp_path / "whole", **keys))


def test_the_interval_of_a_cross_validated_auc_allows_for_the_final_model():
    scores = {"intervals": {"auc": [0.7, 0.8413]}, "per_class": {"a": {"intervals": {"auc": [0.2, 0.4]}}}}
    allow_for_the_final_model(scores)  # 0.8413 and 0.8849 lie 1 and 1.2 standard deviations up
    assert scores["intervals"]["auc"] == pytest.approx([0.7, 0.8849], abs=1e-4)
    assert scores["per_class"]["a"]["intervals"]["auc"] == [0.2, 0.4]


def test_each_finding_is_brought_to_the_folds_own_scale(tmp_path):
    folds = Folds(tmp_path, SimpleNamespace(cross_folds=1, task=MultiLabel()))
    folds.folder.mkdir()
    torch.save({"probe": torch.tensor([[0.0, -3], [2, -2]])}, folds.folder / "0.pt")
    scale, shift = folds.matching(torch.tensor([[0.0, 1], [4, 1.25]]))
    assert scale.tolist() == pytest.approx([0.5, 4]) and shift.tolist() == pytest.approx([0, -7])


def test_test_cases_that_are_asked_for_inform_nothing(tmp_path):
    data = class_folders(tmp_path / "data", {"train/a": 8, "train/b": 8, "test/a": 4, "test/b": 4})
    first = train(tmp_path / "first", dataset_dir=data, **KEYS)
    for file in list((data / "test" / "a").iterdir())[:3]:
        file.rename(data / "test" / "b" / file.name)
    second = train(tmp_path / "second", dataset_dir=data, **KEYS)
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert (first / "calibration.json").read_text() == (second / "calibration.json").read_text()
    assert metrics(first)["cross_validated"] and metrics(first)["test"]["cases"] == 8


def test_an_ensemble_keeps_the_folds_as_members_and_is_fine_tuned_from_the_last(data, tmp_path):
    model = monai_dtsc.load_model(train(tmp_path / "run", dataset_dir=data, ensemble=True, test_size=0.2, **KEYS))
    expected = table(tmp_path / "run" / "predictions.csv").set_index("image")["p_ill"]
    assert len(model.members) == 6
    assert list(model.predict(data).set_index("image")["p_ill"][expected.index]) == pytest.approx(
        list(expected), abs=1e-5
    )
    tuned = train(tmp_path / "tuned", dataset_dir=data, weights=tmp_path / "run", learning_rate=1e-9)
    torch.testing.assert_close(weights(tuned)["head.weight"], weights(tmp_path / "run")["members.5.head.weight"])


@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_labels_a_class_train(count, tmp_path):
    data = class_folders(tmp_path / "data", {"a": count, "b": count})
    found = metrics(train(tmp_path / "run", dataset_dir=data, **KEYS | {"max_steps": 2}))
    assert found["counts"]["labeled_train"] == 2 * count and not found["calibrated"]


@pytest.mark.parametrize(
    ("keys", "folds", "val", "test"),
    [
        ({}, 5, 0, 0),
        ({"test_size": 0.25}, 5, 0, 30),
        ({"val_size": 0.1}, 0, 12, 24),
        ({"many": (100, 60)}, 0, 12, 24),
        ({"many": (100, 61)}, 5, 0, 0),
    ],
)
def test_the_default_follows_the_labels_and_what_was_asked_for(keys, folds, val, test, pictures, monkeypatch):
    for name, count in zip(("MANY_PATIENTS", "MANY_OF_A_CLASS"), keys.pop("many", ()), strict=False):
        monkeypatch.setattr(split, name, count)
    found = cohort(pictures, cross_fit=None, **keys)
    assert (found.cross_folds, len(found.side("val")), len(found.side("test"))) == (folds, val, test)


def test_a_given_validation_split_is_honoured_and_no_case_both_chooses_and_calibrates(tmp_path):
    found = cohort(class_folders(tmp_path, {"train/a": 8, "train/b": 8, "val/a": 4, "val/b": 4}), cross_fit=None)
    roles = found.table().query("split == 'val'")["held_out_for"].value_counts()
    assert found.cross_folds == 0 and dict(roles) == {"choosing": 4, "calibrating": 4}


def test_an_operating_point_that_cannot_be_set_stops_before_training(tmp_path):
    data = class_folders(tmp_path / "data", {"a": 8, "b": 1})
    with refused("sensitivity of b", "1 held-out"):
        train(tmp_path / "run", dataset_dir=data, positive="b", sensitivity=0.9, **KEYS)
    assert not (tmp_path / "run").exists()
