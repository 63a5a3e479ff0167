"""Two ways to use a 2D network, and its weights, on volumes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from monai_dtsc.networks.tap import plain


class SlicePooling(nn.Module):
    """Runs a 2D network on every slice along the last axis, and takes each feature's maximum over a scan's slices.

    Scans of different depth share a batch once `repeat_slices` has padded them: a repeat cannot change a maximum.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, volumes: Tensor) -> Tensor:
        slices = volumes.permute(0, 4, 1, 2, 3)  # (batch, depth, channels, x, y)
        features = self.network(slices.flatten(0, 1)).reshape(slices.shape[0], slices.shape[1], -1)
        return features.amax(dim=1)


def repeat_slices(scans: Tensor, depth: int) -> Tensor:
    """Pad the last axis to `depth` by starting again from the first slice."""
    return scans[..., torch.arange(depth, device=scans.device) % scans.shape[-1]]


def collate_scans(cases: Sequence[dict[str, Any]]) -> Any:
    """A `collate_fn` for dictionaries whose "image" differs in depth."""
    depth = max(case["image"].shape[-1] for case in cases)
    return default_collate([{**case, "image": repeat_slices(plain(case["image"]), depth)} for case in cases])


def _triple(pair: Any) -> tuple[int, int, int]:
    return (pair,) * 3 if isinstance(pair, int) else (pair[0], pair[1], pair[0])


@torch.no_grad()
def inflate(module: nn.Module) -> nn.Module:
    """The 3D twin of a 2D convolutional network. It starts out treating each slice as the 2D network did."""
    twin: nn.Module
    if isinstance(module, nn.Conv2d):
        sizes = [_triple(size) for size in (module.kernel_size, module.stride, module.padding, module.dilation)]
        twin = nn.Conv3d(module.in_channels, module.out_channels, *sizes, module.groups, module.bias is not None)  # type: ignore[call-arg,arg-type,misc]
        twin.weight.zero_()[..., sizes[0][2] // 2] = module.weight
        twin.bias = module.bias
        return twin
    if isinstance(module, nn.BatchNorm2d):
        twin = nn.BatchNorm3d(module.num_features, module.eps, module.momentum)
        twin.load_state_dict(module.state_dict())
        return nn.Sequential(twin, *module.children()) if list(module.children()) else twin  # timm fuses activations in
    if isinstance(module, nn.MaxPool2d | nn.AvgPool2d):
        pool = nn.MaxPool3d if isinstance(module, nn.MaxPool2d) else nn.AvgPool3d
        return pool(
            _triple(module.kernel_size), _triple(module.stride), _triple(module.padding), ceil_mode=module.ceil_mode
        )
    if isinstance(module, nn.AdaptiveAvgPool2d):
        return nn.AdaptiveAvgPool3d(1)
    for name, child in module.named_children():
        setattr(module, name, inflate(child))
    return module
