"""Choosing the preprocessing that suits the cases, and decoding them with it.

A sample of the cases gives a first choice. Decoding tells the facts of every case, and if those call for another
choice, the cases are decoded again. So all cases decide, and yet most data is read only once.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from monai_dtsc.data.cache import Cache, digest
from monai_dtsc.data.case_facts import CaseFacts, facts_of
from monai_dtsc.data.parallel import parallel_map
from monai_dtsc.data.settings import DataSettings
from monai_dtsc.errors import InputError
from monai_dtsc.io.scan import Source
from monai_dtsc.transforms.preprocess import COLORFUL, WINDOWS, Preprocess, load_case

SAMPLE = 24
VIVID_SHARE = 0.002  # or its share of vivid pixels, as where Doppler ultrasound shows flow in one vessel
VIEW_TOLERANCE = 0.1  # a field of view that is this near to the typical one is not worth decoding again
ImageSize = Callable[[int], int | Sequence[int]]


def _read_facts(settings: DataSettings, sources: Sequence[Source]) -> CaseFacts | None:
    try:
        return facts_of(load_case(sources, settings.channel, settings.decoder))
    except Exception:  # listed with the others when all cases are decoded
        return None


def _sample_facts(cases: pd.Series, settings: DataSettings, cache: Cache) -> list[CaseFacts]:
    sample = list(cases.iloc[np.unique(np.linspace(0, len(cases) - 1, SAMPLE).astype(int))])
    key = digest("sample", settings.channel, settings.decoder, [cache.key_of(sources) for sources in sample])
    found = cache.once(key, lambda: list(parallel_map(partial(_read_facts, settings), sample, 0, "Looking", 1)))
    return [CaseFacts(*facts) for facts in found if facts]


def _channels(facts: Sequence[CaseFacts], decoder: int) -> int:
    """Three if any case is in colour, since its colour may be what marks its class. Otherwise the usual number."""
    counts = Counter(1 if case.color and case.colorfulness < COLORFUL else case.channels for case in facts)
    if decoder == 1:
        color = counts[3] > len(facts) / 10
    else:
        color = any(case.colorfulness >= COLORFUL or case.vivid_share > VIVID_SHARE for case in facts)
    return 3 if color and counts.keys() <= {1, 3} else counts.most_common(1)[0][0]


def _in_hounsfield_units(facts: Sequence[CaseFacts], decoder: int) -> bool:
    """Whether the cases are CT, by their headers or, where those do not say, by their values."""
    stated, unstated = (np.array([case.ct is answer for case in facts]) for answer in (True, None))
    least, low, middle, high, greatest = np.array([case.levels for case in facts]).T
    air = (low > -3100) & (low < -700)
    if decoder == 1:
        return bool(np.mean(stated | (air & (greatest > 0))) > 0.5)
    padded = np.array([case.padded for case in facts])
    if np.mean(stated | (unstated & (air | padded))) > 0.5:
        return True
    # A crop with no air is known by its tissue. Other modalities have a background at zero, or a wider range.
    tissue = unstated & ((low > -3100) | padded) & (middle < 500) & (high < 2000)
    no_background = np.abs(low) > 0.1 * np.abs(high)
    standardized = np.quantile(np.maximum(-low, high), 0.9) < 20
    signed = np.mean(least < 0) >= 0.1
    soft_volumes = facts[0].dims == 3 and greatest.max() < 200
    return bool(
        np.mean(stated | tissue) > 0.9 and no_background.mean() >= 0.2 and not standardized and (signed or soft_volumes)
    )


def _choose(facts: Sequence[CaseFacts], settings: DataSettings, image_size: ImageSize) -> Preprocess:
    dims = settings.spatial_dims or (3 if 2 * sum(case.dims == 3 for case in facts) > len(facts) else 2)
    lengths = image_size(dims)
    size = (lengths,) * dims if isinstance(lengths, int) else tuple(lengths)
    if len(size) != dims:
        raise InputError(f"image_size {list(size)} does not suit {dims}D cases. Give one number, or {dims}.")
    facts = [case for case in facts if case.dims == dims]
    if not facts:
        return Preprocess(size, channel=settings.channel, decoder=settings.decoder)
    channels = settings.channels or _channels(facts, settings.decoder)
    window = None if isinstance(settings.window, str) else settings.window
    if settings.window == "auto" and _in_hounsfield_units(facts, settings.decoder):
        window = WINDOWS["wide"]
    keep_slices, view = settings.keep_slices and dims == 3, None
    extents = [case.extent for case in facts if case.extent]
    if extents and not keep_slices:
        view = tuple(float(f"{side:.3g}") for side in np.median(extents, axis=0))
    return Preprocess(size, channels, window, view, settings.channel, keep_slices, settings.decoder)


def _serves(first: Preprocess, best: Preprocess) -> bool:
    if replace(first, field_of_view=None) != replace(best, field_of_view=None):
        return False
    return np.allclose(first.field_of_view or 0, best.field_of_view or 0, rtol=VIEW_TOLERANCE)


def survey_and_decode(
    cases: pd.Series, settings: DataSettings, cache: Cache, image_size: ImageSize
) -> tuple[Preprocess, pd.DataFrame]:
    """The preprocessing for the cases, given as their sources, and their entries in the cache.

    `image_size` gives the input's size for 2 or 3 spatial dimensions.
    """
    preprocess = _choose(_sample_facts(cases, settings, cache), settings, image_size)
    entries = cache.decode(cases, preprocess, settings.workers)
    if settings.decoder > 1:
        best = _choose(list(entries["facts"].dropna()), settings, image_size)
        if not _serves(preprocess, best):
            preprocess, entries = best, cache.decode(cases, best, settings.workers)
    return preprocess, entries.drop(columns="facts")
