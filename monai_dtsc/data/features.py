"""Computing each case's frozen features once.

They lie beside the decoded pixels, in segments of the same kind. A case's features are found by the encoder's weights
and by the very pixels that the encoder is given, so no change to either can be served stale features.
"""

import hashlib
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from monai_dtsc.data.cache import SEGMENT_BYTES, read_cached
from monai_dtsc.data.cohort import Cohort
from monai_dtsc.data.loaders import CaseDataset, batch_size_for, with_transform
from monai_dtsc.errors import InputError
from monai_dtsc.networks import AutocastInferer, Classifier
from monai_dtsc.networks.features import depth_features, fingerprint

log = logging.getLogger(__name__)
SAVE_SECONDS = 60  # the most work that an interruption loses
_PART = "features"


def _keys(dataset: CaseDataset) -> list[str]:
    """A fingerprint of each case as the encoder gets it. Without a transform, the stored pixels settle that."""
    keys = []
    for rows in dataset.in_order(max(1, 2**25 // dataset[0]["image"].nbytes)):
        if dataset.transform is None:
            batch = read_cached(dataset.segments[rows], dataset.slots[rows])
        else:
            batch = dataset[rows]["image"].contiguous().numpy()
        form = repr((batch.dtype.str, batch.shape[1:])).encode()
        keys += [hashlib.sha256(form + case.tobytes()).hexdigest()[:24] for case in batch]
    return keys


class CachedFeatures:
    """An encoder's `depth_features` of a cohort's cases. Call it with some of the cases to get their rows.

    Args:
        cohort: the data.
        encoder: on the device that is to compute what the cache lacks.
        transform: a bundle's `preprocessing`, if it has steps after the reading.

    Example:
        features = CachedFeatures(cohort, encoder)
        rows = features(cohort.side("train"))
    """

    def __init__(self, cohort: Cohort, encoder: Classifier, transform: Callable[..., Any] | None = None) -> None:
        self.cohort, self.encoder, self.transform = cohort, encoder.eval(), transform
        self._prefix = f"features_{fingerprint(encoder)}"
        self._segments, self._slots = np.full(len(cohort.cases), "", object), np.full(len(cohort.cases), -1)

    def __call__(self, cases: pd.DataFrame) -> Tensor:
        """The features of one case or more, (cases, width), on the CPU."""
        self.prepare(cases)
        places = self.cohort.cases.index.get_indexer(cases.index)
        return torch.from_numpy(read_cached(self._segments[places], self._slots[places], _PART))

    def dataset(self, cases: pd.DataFrame) -> CaseDataset:
        """Cases as the encoder gets them."""
        return with_transform(self.cohort.dataset(cases), self.transform)

    def prepare(self, cases: pd.DataFrame) -> None:
        """Find these cases in the cache, and compute those that it lacks. Call it first if they are read in parts."""
        places = self.cohort.cases.index.get_indexer(cases.index)
        places = places[self._slots[places] < 0]
        if not len(places):
            return
        cache, dataset = self.cohort.cache, self.dataset(self.cohort.cases.iloc[places])
        keys = _keys(dataset)
        with cache.locked(self._prefix):
            segments = cache.sound_segments(self._prefix, set(keys), [_PART])
            stored = {key for held in segments.values() for key in held}
            if missing := {key: row for row, key in enumerate(keys) if key not in stored}:
                segments |= self._compute(dataset, missing)
        found = {key: (segment, slot) for segment, held in segments.items() for slot, key in enumerate(held)}
        self._segments[places], self._slots[places] = zip(*(found[key] for key in keys), strict=True)

    def _compute(self, dataset: CaseDataset, missing: dict[str, int]) -> dict[str, dict[str, Any]]:
        """Store the features of the rows in `missing`, and return the keys that each new segment holds."""
        log.info(f"Computing the features of {len(missing)} cases. They are cached for the next time.")
        keys, rows = list(missing), list(missing.values())
        size = batch_size_for(dataset[0]["image"].shape[1:], self.encoder.mean.device)
        segments, waiting, saved, saved_at = {}, [], 0, time.monotonic()
        with tqdm(desc="Features", total=len(rows), delay=2, mininterval=1, leave=False) as bar:
            for start in range(0, len(rows), size):
                waiting.append(self.encode(dataset[rows[start : start + size]]["image"]))
                if not np.isfinite(waiting[-1]).all():
                    raise InputError("Some features are not finite. Check the backbone's weights, and preprocessing.")
                done = start + len(waiting[-1])
                bar.update(len(waiting[-1]))
                is_full = len(waiting) * waiting[0].nbytes >= SEGMENT_BYTES
                if done == len(rows) or is_full or time.monotonic() - saved_at > SAVE_SECONDS:
                    held = dict.fromkeys(keys[saved:done])
                    segment = self.cohort.cache.write_segment(self._prefix, held, {_PART: np.concatenate(waiting)})
                    segments[segment] = held
                    waiting, saved, saved_at = [], done, time.monotonic()
        return segments

    @torch.no_grad()
    def encode(self, images: Tensor) -> np.ndarray:
        """In float32, as in inference, so that a model predicts on new files what it did on cached features."""
        images = images.to(self.encoder.mean.device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            features = AutocastInferer(False)(images, lambda batch: depth_features(self.encoder, batch))
        return features.cpu().numpy()
