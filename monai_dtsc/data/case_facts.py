"""The few facts about a case from which the preprocessing is chosen."""

from typing import NamedTuple

import numpy as np

from monai_dtsc.io.scan import Scan
from monai_dtsc.transforms.preprocess import color_gaps, extent_of

VIVID = 0.25  # a gap between a pixel's channels that neither a tint nor compression makes
BELOW_AIR = -1100  # in Hounsfield units


class CaseFacts(NamedTuple):
    dims: int
    channels: int
    color: bool  # whether the channels are red, green and blue
    colorfulness: float  # the mean gap between a pixel's channels, as a share of white
    vivid_share: float  # of the pixels
    ct: bool | None  # None where neither the header nor the type of the values tells
    padded: bool  # with one value below that of air
    levels: list[float]  # the least value, the 2nd, 50th and 98th percentiles, and the greatest value
    extent: list[float] | None  # in millimetres; a picture or a cine clip has none


def facts_of(scan: Scan) -> CaseFacts:
    gaps = color_gaps(scan) if scan.color else np.zeros(1)
    ct, padded, levels = scan.ct, False, [0.0] * 5
    if scan.values.dtype.kind in "bu":
        ct = bool(ct)  # Hounsfield units need a sign, so the levels would tell nothing
    else:
        sample, least = scan.values[:, ::2, ::2], float(scan.values.min())
        levels = [least, *np.percentile(sample, [2, 50, 98], method="lower").tolist(), float(scan.values.max())]
        padded = least < BELOW_AIR and bool((sample == least).mean() > 0.01)
    extent = extent_of(scan).tolist() if scan.dims == 3 and not scan.cine else None
    colorfulness, vivid_share = float(gaps.mean()), float((gaps > VIVID).mean())
    return CaseFacts(scan.dims, len(scan.values), scan.color, colorfulness, vivid_share, ct, padded, levels, extent)
