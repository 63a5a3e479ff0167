import shutil

import numpy as np
import pytest
import torch

from monai_dtsc.apps.training import open_bundle, settings_of
from monai_dtsc.data import CaseDataset, StepLoader
from monai_dtsc.networks import Classifier
from monai_dtsc.networks.encoders.rates import TRANSFORMER_RATE
from monai_dtsc.templates import package_presets
from monai_dtsc.training.presets import with_preset
from monai_dtsc.training.run_folder import inherited_keys
from tests.making import ROOT, refused, train, weights

CONVNEXT = "convnext_tiny.fb_in22k"
VIT = "vit_small_patch14_dinov2.lvd142m"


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


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ({"backbone": VIT}, TRANSFORMER_RATE),
        ({"backbone": VIT, "weights": "file.pt"}, TRANSFORMER_RATE),
        ({"backbone": "swin_tiny_patch4_window7_224", "preset": "best"}, TRANSFORMER_RATE),
        ({"backbone": "cvt13", "dims": 3}, TRANSFORMER_RATE),
        ({"presets": {"screen": {"backbone": VIT}}, "preset": "screen"}, TRANSFORMER_RATE),
        ({"backbone": "convnext_atto"}, 2e-4),
        ({"backbone": CONVNEXT, "dims": 3}, 2e-4),
        ({"preset": "best"}, 1.5e-4),
        ({"backbone": "resnetv2_50x1_bit"}, 3e-3),
        ({"backbone": "densenet121"}, 3e-3),
        ({"backbone": VIT, "pretrained": False}, 3e-3),
        ({"backbone": VIT, "learning_rate": 0.01}, 0.01),
        ({"backbone": VIT, "presets": {"screen": {"learning_rate": 0.01}}}, 0.01),
        ({"backbone": "cvt13", "preset": "paper"}, 1e-4),
    ],
)
def test_a_presets_rate_is_limited_by_the_kind_of_pretrained_backbone(keys, rate):
    assert chosen(**keys)[1] == rate


def test_a_run_that_0_3_0_began_keeps_its_rate_and_its_frozen_share(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "stored" / "release_0_3_0.zip", tmp_path)
    inherited = inherited_keys(tmp_path / "unfinished")
    assert chosen(**inherited, backbone=VIT) == (VIT, 3e-3) and inherited["freeze"] == 0


@pytest.mark.parametrize("preset", ["quick", "best"])
def test_a_trained_model_names_its_own_backbone(run, preset):
    assert chosen(weights=str(run), preset=preset)[0] == "small"


def test_two_stages_of_convnext_tiny_are_its_first_62_tensors():
    with torch.device("meta"):
        network = Classifier(CONVNEXT, 3, 2, (32, 32))
    network.freeze(package_presets()["quick"]["freeze"])
    learns = [parameter.requires_grad for parameter in network.backbone.parameters()]
    assert learns == [False] * 62 + [True] * 118 and int(0.345 * len(learns)) == 62


@pytest.mark.parametrize("freeze", [1, -0.5, "two stages", "2"])
def test_freeze_is_a_share_or_a_number_of_stages(freeze):
    with refused("freeze", '"2 stages"'):
        chosen(freeze=freeze)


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
