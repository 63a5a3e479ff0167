"""A backbone that cuts its input into patches drops the rows and columns that fill no whole patch."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


def seen_size(backbone: nn.Module, size: Sequence[int]) -> list[int]:
    """How much of each side the backbone's patches cover: 84 of 96 pixels, for patches of 14."""
    modules = list(backbone.modules())
    first = next((module for module in modules if isinstance(module, nn.Conv2d | nn.Conv3d)), None)
    pads_itself = any(getattr(module, "dynamic_img_pad", False) for module in modules)
    if first is None or max(first.stride) <= 2 or pads_itself or isinstance(first.padding, str):
        return list(size)
    seen = list(size)
    for axis, (kernel, stride, padding) in enumerate(zip(first.kernel_size, first.stride, first.padding, strict=True)):
        if size[axis] >= kernel:
            seen[axis] -= max(0, (size[axis] + 2 * padding - kernel) % stride - padding)
    return seen


def shrink_into(images: Tensor, seen: Sequence[int], size: Sequence[int]) -> Tensor:
    """Resize whole images to `seen`, and pad them to `size` with a margin that the backbone drops."""
    shrunk = F.interpolate(images, list(seen), mode="bilinear" if len(seen) == 2 else "trilinear")
    margins = [margin for full, part in zip(size[::-1], seen[::-1], strict=True) for margin in (0, full - part)]
    return F.pad(shrunk, margins)
