"""How a batch lies in space: which axis holds its channels, and how far apart its pixels are."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from monai.data import MetaTensor
from torch import Tensor, nn

from monai_dtsc.networks import SlicePooling

SPACING_KEY = "grid_spacing"  # where a dictionary batch of plain tensors holds its spacing


def spacing_of(images: Tensor) -> Tensor | None:
    """Each row's spacing, (rows, spatial axes), from a `MetaTensor`'s affine. Other tensors have none."""
    dims = images.ndim - 2
    if not isinstance(images, MetaTensor) or not 0 < dims < images.affine.shape[-1]:
        return None
    return images.affine[..., :-1, :dims].norm(dim=-2).float().expand(len(images), dims)


@dataclass(frozen=True)
class Layout:
    """What perturbations must know of a batch. The default is (rows, channels, *space), with square pixels.

    Args:
        bags: whether a case is a bag of tiles, so that the batch is (rows, tiles, channels, *space).
        channels_last: whether the channels follow the spatial axes.
        spacing: (rows, spatial axes), in any unit. It is NaN along an axis whose spacing is not known.
    """

    bags: bool = False
    channels_last: bool = False
    spacing: Tensor | None = None

    @classmethod
    def taken_by(cls, network: nn.Module, images: Tensor) -> Self:
        """Find the axis of `images` that the network's first convolution reads as channels."""
        modules = list(network.modules())
        if images.ndim < 4 or any(isinstance(module, SlicePooling) for module in modules):
            return cls()
        first = next((module for module in modules if isinstance(module, nn.Conv2d | nn.Conv3d)), None)
        if first is None:
            return cls(bags=images.ndim > 5 or (images.ndim == 5 and images.shape[2] == 3))
        channels, spare_axes = first.in_channels, images.ndim - 2 - len(first.kernel_size)
        if images.shape[1] == channels and spare_axes <= 0:
            return cls()
        if images.ndim > 4 and images.shape[2] in (channels, 1, 3):
            return cls(bags=True)
        if images.shape[-1] == channels <= 4:
            return cls(bags=spare_axes > 0, channels_last=True)
        return cls()

    def rows(self, rows: slice) -> Self:
        """The layout of some of the batch's rows."""
        return self if self.spacing is None else replace(self, spacing=self.spacing[rows])

    def standard(self, batch: Tensor) -> Tensor:
        """The batch as (rows, channels, *space). A bag's tiles become channels, so that no tile mixes with another."""
        if self.channels_last:
            batch = batch.movedim(-1, 2 if self.bags else 1)
        return batch.flatten(1, 2) if self.bags else batch

    def restore(self, standard: Tensor, like: Tensor) -> Tensor:
        """The inverse of `standard`, for a batch that was laid out as `like` is."""
        batch = torch.unflatten(standard, 1, (like.shape[1], -1)) if self.bags else standard
        return batch.movedim(2 if self.bags else 1, -1).contiguous() if self.channels_last else batch
