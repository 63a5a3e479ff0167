from contextlib import nullcontext

import pytest
import torch
from torch import nn

from monai_dtsc.networks.depthwise import QuickDepthwise


@pytest.mark.parametrize(
    ("sides", "kernel", "options", "quick"),
    [
        ((3, 3), 7, {"padding": 3}, True),
        ((6, 5), (7, 3), {"padding": (3, 1), "bias": False}, True),
        ((1, 1), 3, {"padding": 1}, True),
        ((6, 6), 3, {"padding": 1, "stride": 2}, False),
        ((6, 6), 3, {"padding": 1, "dilation": 2}, False),
        ((6, 6), 4, {"padding": 2}, False),
        ((9, 9), 3, {"padding": 1}, False),
    ],
)
def test_gradients_are_those_of_torchs_own_convolution(sides, kernel, options, quick):
    torch.manual_seed(0)
    layer, maps = nn.Conv2d(4, 4, kernel, groups=4, **options), torch.randn(5, 4, *sides, requires_grad=True)
    found = []
    for mode in (nullcontext(), QuickDepthwise()):
        with mode:
            result = layer(maps)
        replaced = "KernelGradient" in result.grad_fn.name()
        found.append([result, *torch.autograd.grad(result.relu_().sin().sum(), [maps, *layer.parameters()])])
    torch.testing.assert_close(*found)
    assert replaced == quick
