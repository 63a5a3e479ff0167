"""Where a model's evidence lies, found by hiding one part of a case at a time (occlusion).

The model is only called, so the map means the same for every kind of network. A picture takes 82 forward passes,
and a volume up to 42.
"""

from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
import torch
from torch import Tensor

# A layout is how many windows lie along an axis, and the share of the axis that each covers.
PICTURE, VOLUME = (9, 0.3), (5, 0.45)
SLABS = 8
FAINT = 0.05  # a fall in log-odds so small is not drawn at full brightness

Predict = Callable[[Tensor], np.ndarray]  # from a batch to the probabilities of one class


def _windows(length: int, layout: tuple[int, float]) -> Tensor:
    """Return windows from one end of an axis to the other: (windows, length), from 0 to 1.

    Their edges are soft, since a network would react to a sharp edge as to something new in the picture.
    """
    count, share = layout
    width = max(1.0, share * length)
    centers = torch.linspace(width / 4, length - width / 4, count)
    distances = (torch.arange(length) + 0.5 - centers[:, None]).abs() / width
    return ((0.5 - distances) / 0.3 + 0.5).clamp(0, 1)


def _plane_windows(case: Tensor, layout: tuple[int, float]) -> Tensor:
    """Return a grid of windows over the first two axes: (windows, rows, columns)."""
    rows, columns = (_windows(length, layout) for length in case.shape[1:3])
    return torch.einsum("ar,bc->abrc", rows, columns).flatten(0, 1)


def _spread(effects: Tensor, windows: Tensor) -> Tensor:
    """Give each place the mean effect of the windows that cover it, or 0 if that is negative."""
    return (torch.tensordot(effects, windows, dims=1) / windows.sum(dim=0).clamp(min=1e-6)).relu()


def _by_slice(effects_of: Callable[[Tensor], Tensor], depth: int) -> Tensor:
    """Return each slice's effect, from 0 to 1: that of its slab, and in the strongest slab that of a thinner one."""

    def among(slices: Tensor) -> Tensor:
        parts = slices.tensor_split(min(SLABS, len(slices)))
        slabs = torch.stack([torch.isin(torch.arange(depth), part) for part in parts]).float()
        effects = _spread(effects_of(slabs), slabs)
        return effects / effects.max() if effects.any() else slabs.sum(dim=0)

    coarse = among(torch.arange(depth))
    strongest = next(part for part in torch.arange(depth).tensor_split(SLABS) if coarse.argmax() in part)
    return coarse.index_copy(0, strongest, among(strongest)[strongest])


def occlusion_map(predict: Predict, case: Tensor, batch_size: int = 16) -> Tensor:
    """Return how much hiding each place of `case` lowers the prediction: (1, *space), from 0 to 1.

    A hidden place gets the case's median intensity. A volume's map holds its strongest region only, which is found in
    two steps that cost far less than a grid would. First, windows are hidden through all the slices. Then the window
    that matters most is given back one slab at a time. Hiding a slab would not do: a lesion's other slices stand in.
    """
    fill = case.flatten(1).median(dim=1).values.view(-1, *[1] * (case.ndim - 1))

    def log_odds(masks: Iterable[Tensor]) -> Tensor:
        """Unlike a probability, they still move when the model is all but sure."""
        hidden = (torch.lerp(case, fill, mask) for mask in masks)
        probabilities: list[float] = []
        while batch := list(islice(hidden, batch_size)):
            probabilities.extend(predict(torch.stack(batch)))
        return torch.tensor(probabilities, dtype=torch.float64).logit(eps=1e-15).float()

    before = log_odds([torch.zeros(())])
    if case.ndim == 3:
        windows = _plane_windows(case, PICTURE)
        heat = _spread(before - log_odds(windows), windows)
    else:
        windows = _plane_windows(case, VOLUME)[..., None]
        without = log_odds(windows)
        strongest = windows[without.argmin()]
        by_slice = _by_slice(
            lambda slabs: log_odds(strongest * (1 - slab) for slab in slabs) - without.min(), case.shape[3]
        )
        heat = _spread(before - without, windows) * strongest * by_slice
    return (heat / heat.max().clamp(min=FAINT))[None]
