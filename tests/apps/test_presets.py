import numpy as np
import pytest
import torch

from monai_dtsc.apps.training import open_bundle, settings_of
from monai_dtsc.data import CaseDataset, StepLoader
from monai_dtsc.networks import Classifier
from monai_dtsc.training.presets import with_preset
from tests.making import train, weights

CONVNEXT = "convnext_tiny.fb_in22k"


def chosen(dims=2, **keys):
    settings = settings_of(open_bundle("isic", {"dataset_dir": "data", "device": "cpu", **keys}))
    settings = with_preset(settings, dims)
    return settings.backbone, settings.learning_rate


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, (CONVNEXT, 2e-4)),
        ({"backbone": CONVNEXT, "weights": "file.pt"}, (CONVNEXT, 2e-4)),
        ({"weights": "file.pt"}, ("resnet18", 3e-3)),
        ({"backbone": "resnet50"}, ("resnet50", 3e-3)),
        ({"pretrained": False}, ("resnet18", 3e-3)),
        ({"dims": 3}, ("resnet18", 1e-3)),
        ({"dataset_dir": None}, ("small", 3e-3)),
    ],
)
def test_quick_is_only_for_its_own_pretrained_backbone_in_2d(keys, wanted):
    assert chosen(**keys) == wanted


def test_a_trained_model_names_its_own_backbone(run):
    assert chosen(weights=str(run))[0] == "small"


def test_frozen_layers_stay_and_the_rest_learn(run, pictures, tmp_path):
    before, after = weights(run), weights(train(tmp_path, dataset_dir=pictures, weights=run, freeze=0.25))
    same = [torch.equal(before[name], after[name]) for name in ("backbone.0.weight", "backbone.3.weight")]
    assert same == [True, False]


def test_findings_start_at_their_prevalence():
    network = Classifier("small", 1, 2, (8, 8))
    network.start_at_prevalence(np.array([[1, -1], [0, -1], [0, 1], [0, 1]]))
    assert network.head.bias.sigmoid().tolist() == pytest.approx([2 / 6, 3 / 4])


@pytest.mark.parametrize(("balance", "rare"), [(True, 100), (0.5, 40), (False, 200 / 17)])
def test_half_balance_draws_classes_by_the_square_root_of_their_size(balance, rare):
    marks = np.eye(2)[[0] * 32 + [1] * 2]
    loader = StepLoader(
        CaseDataset(np.zeros(34), np.zeros(34), torch.tensor(marks.argmax(axis=1))), 10, balance=balance
    )
    drawn = np.bincount([case for step in range(20) for case in loader.indices(step)])
    assert drawn[32:].sum() == pytest.approx(rare, abs=1) and np.ptp(drawn[:32]) <= 1
