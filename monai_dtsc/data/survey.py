"""Choosing the preprocessing from a sample of the cases."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from monai_dtsc.data.cache import Cache, digest, key_of
from monai_dtsc.data.parallel import parallel_map
from monai_dtsc.data.settings import DataSettings
from monai_dtsc.errors import InputError
from monai_dtsc.io.scan import Channel, Source
from monai_dtsc.transforms.preprocess import WINDOWS, Preprocess, colorfulness, extent_of, load_case

SAMPLE = 24
COLORFUL = 0.02


def _look(channel: Channel, decoder: int, sources: Sequence[Source]) -> dict[str, Any] | None:
    try:
        scan = load_case(sources, channel, decoder)
    except Exception:  # listed with the others when all cases are decoded
        return None
    darkest = float(np.percentile(scan.values[:, ::2, ::2], 2, method="lower"))
    return {
        "dims": scan.dims,
        "channels": 1 if scan.color and colorfulness(scan) < COLORFUL else len(scan.values),
        "ct": scan.ct or (-3100 < darkest < -700 and float(scan.values.max()) > 0),  # air, in Hounsfield units
        "extent": extent_of(scan).tolist() if scan.dims == 3 else None,
    }


class Survey:
    """What most of the cases are like."""

    def __init__(self, cases: pd.Series, settings: DataSettings, cache: Cache) -> None:
        sample = list(cases.iloc[np.unique(np.linspace(0, len(cases) - 1, SAMPLE).astype(int))])
        looks = cache.once(
            digest("probe", settings.channel, settings.decoder, [key_of(sources) for sources in sample]),
            lambda: list(parallel_map(partial(_look, settings.channel, settings.decoder), sample, 0, "Looking", 1)),
        )
        found = [look for look in looks if look]
        self.dims = settings.spatial_dims or (3 if 2 * sum(look["dims"] == 3 for look in found) > len(found) else 2)
        self._found = [look for look in found if look["dims"] == self.dims]
        self._settings = settings

    def preprocess(self, image_size: int | Sequence[int]) -> Preprocess:
        size = (image_size,) * self.dims if isinstance(image_size, int) else tuple(image_size)
        if len(size) != self.dims:
            raise InputError(
                f"image_size {list(size)} does not suit {self.dims}D cases. Give one number, or {self.dims}."
            )
        if not self._found:
            return Preprocess(size, channel=self._settings.channel, decoder=self._settings.decoder)
        counts = [look["channels"] for look in self._found]
        channels = 3 if counts.count(3) > len(counts) / 10 and set(counts) <= {1, 3} else max(counts, key=counts.count)
        window = None if isinstance(self._settings.window, str) else self._settings.window
        if self._settings.window == "auto" and np.mean([look["ct"] for look in self._found]) > 0.5:
            window = WINDOWS["wide"]
        view = None
        keep_slices = self._settings.keep_slices and self.dims == 3
        if self.dims == 3 and not keep_slices:
            view = tuple(float(f"{side:.3g}") for side in np.median([look["extent"] for look in self._found], axis=0))
        return Preprocess(
            size,
            self._settings.channels or channels,
            window,
            view,
            self._settings.channel,
            keep_slices,
            self._settings.decoder,
        )
