"""A file of weights fills the whole backbone, whatever wrote it, or is refused."""

import logging
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn

from monai_dtsc.networks import Classifier
from tests.making import refused


def source(name="test_resnet", seed=0, **options):
    torch.manual_seed(seed)
    network = timm.create_model(name, num_classes=0, **options)
    for parameter in network.parameters():
        nn.init.normal_(parameter)
    return network


def under(prefix, network):
    return network.state_dict(prefix=prefix)


def loaded(stored, folder, name="test_resnet", size=32):
    torch.save(stored, folder / "weights.pth")
    return Classifier(name, 3, 2, (size, size), weights=str(folder / "weights.pth")).backbone


PROJECTOR = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
LAYOUTS = {
    "ddp": lambda wanted, other: under("module.", wanted),
    "compiled": lambda wanted, other: {"model": under("_orig_mod.", wanted), "best": np.float64(0.9)},
    "moco": lambda wanted, other: {
        "epoch": 200,
        "state_dict": under("module.encoder_k.", other)
        | under("module.encoder_q.", wanted)
        | under("module.encoder_q.fc.", PROJECTOR),
    },
    "moco v3": lambda wanted, other: under("module.momentum_encoder.", other) | under("module.base_encoder.", wanted),
    "simclr": lambda wanted, other: {"state_dict": under("encoder.", wanted) | under("projector.", PROJECTOR)},
    "lightly": lambda wanted, other: under("backbone.", nn.Sequential(*list(wanted.children())[:-1])),
    "dino": lambda wanted, other: {
        "student": under("module.backbone.", other),
        "teacher": under("backbone.", wanted) | under("head.", PROJECTOR),
        "args": Namespace(output_dir=Path("out")),
    },
    "lightning": lambda wanted, other: {"state_dict": under("model.net.", wanted), "hyper_parameters": {"a": Path()}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_backbone_is_found_in_a_checkpoint(layout, tmp_path, caplog):
    wanted = source()
    with caplog.at_level(logging.INFO, "monai_dtsc"):
        backbone = loaded(LAYOUTS[layout](wanted, source(seed=1)), tmp_path)
    torch.testing.assert_close(backbone.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    count = sum(tensor.is_floating_point() for tensor in wanted.state_dict().values())
    assert f"Loaded {count} of the {count} tensors" in caplog.text


def test_a_wrapped_vit_is_adapted_to_another_size(tmp_path):
    wanted = source("test_vit")
    backbone = loaded({"teacher": under("backbone.", wanted)}, tmp_path, "test_vit")
    assert torch.equal(backbone.blocks[-1].mlp.fc2.weight, wanted.blocks[-1].mlp.fc2.weight)
    assert backbone.pos_embed.shape[1] == 1 + 2 * 2


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (lambda: source("test_vit").state_dict(), "unfilled"),
        (lambda: {key: value for key, value in source().state_dict().items() if "layer4" not in key}, "layer4"),
        (lambda: {key: value for key, value in source().state_dict().items() if "running" not in key}, "running_mean"),
        (lambda: source(layers=(2, 1, 1, 1)).state_dict(), "layer1.1"),
        (lambda: source(stem_width=8).state_dict(), "size mismatch"),
        (lambda: {"epoch": 3}, "no tensors"),
    ],
)
def test_a_file_for_another_network_is_refused(stored, words, tmp_path):
    with refused("weights.pth", "test_resnet", words):
        loaded(stored(), tmp_path)


def test_objects_beside_the_tensors_are_never_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 1)

    loaded({"model": source().state_dict(), "callback": Marker()}, tmp_path)
    assert not (tmp_path / "ran.npy").exists()
