"""Finding near-copies: neighbouring slices and repeated shots.

Scans of one body part all share their outline, so cases are compared by their fine detail alone.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter

from monai_dtsc.transforms.preprocess import resize

SIDE = 48
NEAR = 0.8  # on brain slices, neighbours correlate above 0.85 and other people below 0.66
NEIGHBORS = 32
_SKETCH, _SKETCH_ERROR, _BLOCK = 128, 0.12, 512


def thumbnail(values: np.ndarray) -> np.ndarray:
    """The detail in a picture, or in a volume's middle slice: SIDE² small integers."""
    flat = values if values.ndim == 3 else values[..., values.shape[3] // 2]
    small = resize(flat.mean(axis=0, keepdims=True), (SIDE, SIDE))[0].numpy()
    detail = (small - gaussian_filter(small, 1)).ravel()
    return (detail * (127 / max(np.abs(detail).max(), 1e-3))).round().astype(np.int8)


def near_pairs(thumbnails: np.ndarray, queries: np.ndarray) -> list[tuple[int, int, float]]:
    """(query, other, correlation) for each query's closest cases above NEAR. A random sketch picks the candidates."""
    stored = torch.from_numpy(thumbnails)
    projection = torch.randn(SIDE**2, _SKETCH, generator=torch.Generator().manual_seed(0))
    sketches = torch.cat([F.normalize(block.float() @ projection) for block in stored.split(_BLOCK)])
    pairs: list[tuple[int, int, float]] = []
    scores = torch.empty(_BLOCK, len(stored))
    for rows in torch.tensor(queries).split(_BLOCK):
        rough = torch.mm(sketches[rows], sketches.T, out=scores[: len(rows)])
        rough[torch.arange(len(rows)), rows] = 0
        hopeful = rough.amax(dim=1) > NEAR - _SKETCH_ERROR
        best, others = rough[hopeful].topk(min(NEIGHBORS, len(stored)), dim=1)
        close = best > NEAR - _SKETCH_ERROR
        first, second = rows[hopeful, None].expand_as(others)[close], others[close]
        exact = torch.einsum("nd,nd->n", F.normalize(stored[first].float()), F.normalize(stored[second].float()))
        near = exact > NEAR
        pairs += zip(first[near].tolist(), second[near].tolist(), exact[near].tolist(), strict=True)
    return pairs
