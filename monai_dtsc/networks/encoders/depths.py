"""What a backbone computes at several depths."""

from typing import Any

import numpy as np
from torch import Tensor, nn

MAX_DEPTHS = 5


def spread_depths(count: int) -> list[int]:
    """Up to five of `count` layers, evenly spread and ending with the last: 2, 5, 7, 9 and 11 of a ViT's twelve."""
    return [int(part[-1]) for part in np.array_split(np.arange(count), min(count, MAX_DEPTHS))]


def feature_maps(backbone: nn.Module, images: Tensor) -> list[Tensor]:
    """The maps or grids of patch tokens at up to five depths, from the input onward. It can be traced for export.

    Args:
        backbone: what `create_backbone` returns.
        images: normalised pictures, as `Classifier.normalize` gives them.

    Returns:
        One tensor of (rows, channels, positions) for each depth. Class and register tokens are left out.
    """
    network: Any = backbone
    if hasattr(network, "forward_intermediates"):  # every network of timm
        maps = network.forward_intermediates(images, norm=True, intermediates_only=True)
    else:
        maps = network.maps(images)
    return [maps[depth].flatten(2) for depth in spread_depths(len(maps))]
