"""The Python functions, and the entries of the configs."""

import json
import logging
import random
import signal
import sys

import numpy as np
import pytest
import torch
from monai.inferers import SimpleInferer

import monai_dtsc
from monai_dtsc.apps.training import open_bundle
from monai_dtsc.errors import InputError
from monai_dtsc.training.pipeline import Pipeline
from tests.making import TINY, class_folders, infer, metrics, refused, table, train, weights

CALLS = []


class Negating(SimpleInferer):
    def __call__(self, inputs, network):
        return -network(inputs)


class Noting:
    def attach(self, engine):
        engine.add_event_handler(next(event for event in engine._allowed_events if event.name == "COMPLETED"), self)

    def __call__(self, engine):
        CALLS.append(dict(engine.state.metrics))


def process_state():
    loggers = map(logging.getLogger, ("", "monai_dtsc", "torch.onnx"))
    return (
        sys.excepthook,
        list(sys.path),
        signal.getsignal(signal.SIGINT),
        torch.get_num_threads(),
        [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def test_train_equals_the_command_returns_the_model_and_leaves_the_process_alone(pictures, tmp_path, monkeypatch):
    command = train(tmp_path / "command", dataset_dir=pictures)
    monkeypatch.setattr("monai_dtsc.training.job.reuse_freed_memory", lambda: pytest.fail("it cannot be undone"))
    monkeypatch.setattr("monai_dtsc.training.process.usable_cores", lambda: 1)
    torch.set_num_threads(2)
    try:
        before = process_state()
        model = monai_dtsc.train("pneumonia", dataset_dir=pictures, output_dir=tmp_path / "function", **TINY)
        assert process_state() == before
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(weights(model.folder), weights(command), rtol=0, atol=0)
    assert len(model.predict(pictures / "across")) == 60


@pytest.mark.parametrize(
    ("key", "hint"),
    [("max_epoch", "max_epochs"), ("optimiser#lr", "optimizer"), ("validate#keymetric", "validate#key_metric")],
)
def test_a_mistyped_key_is_a_plain_error(key, hint, pictures, tmp_path):
    with pytest.raises(InputError, match=f"Did you mean '{hint}'"):
        monai_dtsc.train("pneumonia", dataset_dir=pictures, output_dir=tmp_path, **{key: 3})


def test_a_positive_class_is_only_a_name(tmp_path):
    data = class_folders(tmp_path / "data", {"$1": 4, "%b": 4})
    for number, name in enumerate(("$1", "%b")):
        model = monai_dtsc.train(dataset_dir=data, output_dir=tmp_path / str(number), positive=name, **TINY)
        assert model.description.positive == [name]


def test_check_and_suggest_return_their_tables(run, pictures, tmp_path):
    assert len(monai_dtsc.check(pictures, sheet=tmp_path / "sheet.png")) == 250
    assert list(monai_dtsc.suggest(run, 4, tmp_path / "next.csv")["image"]) == list(
        table(tmp_path / "next.csv")["image"]
    )


def test_an_overridden_inferer_also_validates_and_scores(pictures, tmp_path):
    inferer = {"train#inferer": {"_target_": f"{__name__}.Negating"}}
    run = train(tmp_path, dataset_dir=pictures, max_steps=60, **inferer)
    assert metrics(run)["chosen"]["auc"] > 0.8 and metrics(run)["test"]["auc"] > 0.8


def test_an_overridden_key_metric_chooses_the_weights_and_handlers_run(pictures, tmp_path):
    transform = "$monai.handlers.from_engine(['pred', 'label'])"
    keys = {"key_metric": {"accuracy": {"_target_": "ignite.metrics.Accuracy", "output_transform": transform}}}
    CALLS.clear()
    run = train(tmp_path, dataset_dir=pictures, **keys, **{"validate#handlers": [{"_target_": f"{__name__}.Noting"}]})
    chosen = metrics(run)["chosen"]
    assert len(CALLS) == 4 and (chosen["metric"], chosen["auc"]) == (
        "accuracy",
        max(call["accuracy"] for call in CALLS),
    )


def test_added_preprocessing_trains_and_travels_with_the_model(pictures, tmp_path):
    steps = [
        {"_target_": "NormalizeIntensityd", "keys": "image"},
        {"_target_": "CenterSpatialCropd", "keys": "image", "roi_size": 24},
    ]
    keys = {
        "dataset_dir": pictures,
        "preprocessing": {"_target_": "Compose", "transforms": steps},
        "output_dir": tmp_path / "run",
    }
    batch = next(iter(Pipeline(open_bundle("pneumonia", TINY | keys)).trainer.data_loader))["image"]
    assert batch.shape[2:] == (24, 24) and batch.min() < 0
    model = monai_dtsc.train("pneumonia", **TINY | keys)
    expected = table(model.folder / "predictions.csv").set_index("image")["p_down"]
    for found in (model.predict(pictures), infer(tmp_path / "out", model_dir=model.folder, dataset_dir=pictures)):
        assert list(found.set_index("image")["p_down"][expected.index]) == pytest.approx(list(expected), abs=1e-5)


@pytest.mark.parametrize(("name", "remedy"), [("RandFlipd", "perturb"), ("LoadImaged", "Remove LoadImaged")])
def test_preprocessing_that_cannot_follow_the_reading_is_refused(name, remedy, pictures, tmp_path):
    with refused("preprocessing", remedy):
        train(tmp_path, dataset_dir=pictures, preprocessing={"_target_": name, "keys": "image"})


def test_inference_follows_its_overridden_entries(run, pictures, tmp_path):
    keys = {"model_dir": run, "dataset_dir": pictures / "across"}
    usual = infer(tmp_path, **keys)
    CALLS.clear()
    negated = infer(
        tmp_path, inferer={"_target_": f"{__name__}.Negating"}, handlers=[{"_target_": f"{__name__}.Noting"}], **keys
    )
    assert np.allclose(negated["p_down"], usual["p_across"], atol=1e-6) and len(CALLS) == 1
    hard = infer(
        tmp_path, postprocessing={"_target_": "AsDiscreted", "keys": "pred", "argmax": True, "to_onehot": 2}, **keys
    )
    assert set(hard["p_down"]) <= {0, 1}
    with refused("postprocessing", "Probabilitiesd"):
        infer(tmp_path, postprocessing={"_target_": "Identityd", "keys": "pred"}, **keys)


def test_the_record_holds_the_rate_that_was_used(pictures, tmp_path):
    run = train(tmp_path, dataset_dir=pictures, **{"optimizer#lr": 0.0123})
    assert json.loads((run / "run.json").read_text())["optimizer"]["learning_rate"] == 0.0123
    assert "0.0123" in (run / "report.html").read_text()


def test_a_small_pool_stays_the_pool_and_only_rows_that_train_are_counted(tmp_path):
    data = class_folders(tmp_path / "data", {"a": 10, "b": 10, "unlabeled": 3})
    keys = TINY | {"dataset_dir": data, "output_dir": tmp_path / "run", "method": "dtsc_plus"}
    loader = Pipeline(open_bundle(None, keys)).method.unlabeled_loader
    assert len(loader.dataset) == loader.batch_size == 3
    found = metrics(monai_dtsc.train(**keys).folder)
    assert found["rows_per_second"] * found["training_seconds"] == pytest.approx(6 * 4 + 3 * 3)
