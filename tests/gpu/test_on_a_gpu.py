"""Run with `pytest --gpu`."""

import numpy as np
import pytest
import torch
from monai.engines import SupervisedTrainer
from torch import nn

from monai_dtsc.data import StepLoader
from monai_dtsc.methods import METHODS
from monai_dtsc.networks import AutocastInferer, Classifier, graphs, to_channels_last
from tests.apps.test_resume import interrupt
from tests.making import batches, cohort, infer, metrics, table, train, weights
from tests.methods.test_every_method import OPTIONS


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], graphs.Recording
    monkeypatch.setattr(graphs, "Recording", lambda *arguments: made.append(record(*arguments)) or made[-1])
    return made


@pytest.fixture
def exact():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def trained(name, replay, backbone="small", bf16=False, change=lambda network: None, **options):
    torch.manual_seed(0)
    network = to_channels_last(Classifier(backbone, 1, 3, (32, 32)).cuda())
    change(network)
    method = METHODS[name](batches(2, 6, 1, (1, 32, 32)), seed=0, **OPTIONS.get(name, {}))
    parts = (batches(4, 4, 0, (1, 32, 32)), network, torch.optim.SGD(network.parameters(), 0.01), nn.CrossEntropyLoss())
    inferer = AutocastInferer(bf16, graphs=replay)
    handlers = [method, inferer]
    SupervisedTrainer("cuda", 4, *parts, inferer=inferer, train_handlers=handlers, decollate=False, **options).run()
    return [each.state_dict() for each in (network, *method.networks().values())]


@pytest.mark.parametrize("name", METHODS)
def test_replayed_passes_train_as_launched_ones_do(name, recordings, exact):
    torch.testing.assert_close(trained(name, True), trained(name, False), rtol=1e-3, atol=1e-4)
    assert recordings


@pytest.mark.parametrize("backbone", ["resnet18", "convnext_atto"])
def test_replays_keep_accumulated_gradients_and_frozen_layers_in_bfloat16(backbone, recordings, exact):
    options = {"backbone": backbone, "bf16": True, "accumulation_steps": 2, "change": lambda net: net.freeze(0.3)}
    torch.testing.assert_close(*(trained("mean_teacher", on, **options) for on in (True, False)), rtol=1e-3, atol=1e-4)
    assert len(recordings) == 2


def test_a_backbone_that_waits_for_the_device_is_launched_as_usual(recordings, exact):
    class Waiting(nn.Module):
        def forward(self, features):
            return features / features.abs().max().item()

    options = {"change": lambda network: network.backbone.append(Waiting())}
    torch.testing.assert_close(*(trained("dtsc", on, **options) for on in (True, False)), rtol=1e-3, atol=1e-4)
    assert not recordings


@pytest.mark.parametrize("keys", [{}, {"window": [0, 200]}])
def test_batches_kept_on_the_gpu_are_those_of_the_cache(pictures, keys):
    found = cohort(pictures, **keys)
    dataset = found.dataset(found.side("train", True), labeled=True)
    read = next(iter(StepLoader(dataset, 8)))
    dataset.gpu = torch.device("cuda")
    kept = next(iter(StepLoader(dataset, 8)))
    assert kept["image"].is_cuda
    torch.testing.assert_close(kept, read, check_device=False)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_through_the_bundle(method, pictures, tmp_path):
    arguments = {"noteacher_ga": {"gamma": [0.4, 0.6]}}.get(method, {})
    run = train(tmp_path, dataset_dir=pictures, method=method, method_args=arguments, max_steps=40, fast_gpu=True)
    assert metrics(run)["val"]["auc"] > 0.7


@pytest.mark.parametrize("method", ["dtsc", "dtsc_plus"])
def test_a_run_resumes_to_nearly_the_same_weights(method, pictures, tmp_path):
    keys = {"dataset_dir": pictures, "method": method, "max_steps": 16, "validations": 1, "amp": False}
    keys |= {"learning_rate": 1e-4, "fast_gpu": True}
    interrupt(tmp_path / "cut", 6, **keys)
    first, second = (weights(train(tmp_path / name, **keys)) for name in ("cut", "whole"))
    torch.testing.assert_close(first, second, rtol=0.02, atol=2e-3)


def test_a_model_from_the_gpu_predicts_alike_on_the_cpu(pictures, tmp_path):
    run = train(tmp_path / "run", dataset_dir=pictures, max_steps=40)
    said = infer(tmp_path / "out", model_dir=run, dataset_dir=pictures, device="cpu").set_index("image")
    tested = table(run / "predictions.csv").set_index("image")
    np.testing.assert_allclose(said.loc[tested.index, "p_down"], tested["p_down"], atol=1e-3)


def test_volumes_train_and_a_time_limit_sets_the_steps(tmp_path):
    run = train(tmp_path, "alzheimer", max_steps=None, max_minutes=0.6, volumes="inflate", fast_gpu=True, image_size=16)
    assert metrics(run)["steps"] > 5
