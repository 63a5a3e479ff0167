"""Copies of a user's network, and passes that leave it as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from monai_dtsc.errors import unknown
from monai_dtsc.networks.tap import FeatureTap, unwrap


def clean_copy(network: nn.Module) -> nn.Module:
    """A copy of the bare network, without taps or gradients."""
    twin = copy.deepcopy(unwrap(network))
    for module in twin.modules():
        for key in [key for key, hook in module._forward_hooks.items() if isinstance(hook, FeatureTap)]:
            del module._forward_hooks[key]
    twin.zero_grad()
    return twin


def sibling(network: nn.Module, reinitialize: str = "head", keep_bias: bool = False) -> nn.Module:
    """A copy that starts differently in "all" layers, or only in its "head", which keeps pretrained weights.

    `keep_bias` leaves a head that starts at the classes' prevalence there.
    """
    if reinitialize not in ("head", "all"):
        raise unknown("reinitialize", reinitialize, ["head", "all"])
    twin = clean_copy(network)
    layers = [module for module in twin.modules() if hasattr(module, "reset_parameters")]
    heads = [module for module in layers if isinstance(module, nn.Linear)] or layers
    for layer in layers if reinitialize == "all" else heads[-1:]:
        bias = copy.deepcopy(getattr(layer, "bias", None))
        layer.reset_parameters()  # type: ignore[operator]
        if keep_bias and bias is not None:
            layer.bias = bias
    return twin


@contextmanager
def frozen_statistics(network: nn.Module) -> Iterator[None]:
    """Batch norm still uses the batch, but its running statistics stay as they are."""
    momenta = {module: module.momentum for module in network.modules() if isinstance(module, _NormBase)}
    for module in momenta:
        module.momentum = 0.0
    try:
        yield
    finally:
        for module, momentum in momenta.items():
            module.momentum = momentum
