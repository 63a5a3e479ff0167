import pytest
import torch

from monai_dtsc.networks import feature_maps
from monai_dtsc.networks.backbones import create_backbone
from monai_dtsc.networks.encoders.depths import spread_depths


def test_depths_are_spread_and_end_with_the_last():
    assert spread_depths(12) == [2, 5, 7, 9, 11] and spread_depths(3) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("small", [(16, 256), (32, 64), (48, 16), (64, 4)]),
        ("test_convnext", [(24, 64), (32, 16), (48, 4), (64, 1)]),
        ("test_vit", [(64, 4)] * 5),
    ],
)
def test_maps_have_rows_channels_and_positions(name, shapes):
    maps = feature_maps(create_backbone(name, 1, (32, 32), None).eval(), torch.rand(3, 1, 32, 32))
    assert [tuple(each.shape) for each in maps] == [(3, *shape) for shape in shapes]
