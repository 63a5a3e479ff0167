"""Decoding each file once.

The cache is a set of segments that are written whole and never changed, so builds that are interrupted or run at the
same time cannot spoil it. An entry is found by its files' paths, sizes and times.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock

from monai_dtsc.cache_folder import cache_root
from monai_dtsc.data.parallel import decoding_chunk, parallel_map
from monai_dtsc.data.splits.near_copies import thumbnail
from monai_dtsc.errors import InputError
from monai_dtsc.io.scan import Scan, Source
from monai_dtsc.storage import atomic
from monai_dtsc.transforms.preprocess import Preprocess

LAYOUT = 2  # raise it when the cache's files change their form
SEGMENT_BYTES, SEGMENT_CASES = 2**27, 8192
_DETACHED = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.MULTILINE)


def digest(*things: object) -> str:
    return hashlib.blake2b(repr(things).encode(errors="replace"), digest_size=12).hexdigest()


def stamp(file: str) -> list[int]:
    """What changes when the file, or the pixel file that its header names, does."""
    try:
        status = os.stat(file)
        found = _DETACHED.search(Path(file).read_bytes()) if file.lower().endswith((".mhd", ".nhdr")) else None
    except OSError:
        return []
    beside = stamp(str(Path(file).parent / os.fsdecode(found[1]))) if found else []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, *beside]


def key_of(sources: Sequence[Source]) -> str:
    return digest([(source.member, [(file, stamp(file)) for file in source.files]) for source in sources])


def reason_for(error: Exception) -> str:
    """Why a file cannot be read, in a line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError) else f"cannot be read ({text[-160:] or type(error).__name__})"


class Decoded(NamedTuple):
    pixels: np.ndarray
    thumbnail: np.ndarray
    content: str  # equal for identical pixels, whatever the file's format
    shape: str


def _levels(scan: Scan) -> np.ndarray:
    """The scan's values from 0 to 1023, so that bit depth and rescaling make no difference."""
    values = scan.values.astype(np.float32, order="C")
    values -= values.min()
    values *= 1023 / (values.max() or 1)
    return values


def content_of(scan: Scan) -> str:
    """A fingerprint of a loaded case, which is equal for identical pixels whatever the file's format."""
    whole = (_levels(scan) + 0.4321).astype(np.uint16)  # no ratio of whole numbers ties at .4321
    return hashlib.sha256(whole.data).hexdigest()[:24]


def _decode(preprocess: Preprocess, sources: Sequence[Source]) -> Decoded | str:
    try:
        scan = preprocess.load(sources)
        shape = "x".join(map(str, scan.values.shape[1:]))
        return Decoded(preprocess.compact(scan), thumbnail(_levels(scan)), content_of(scan), shape)
    except Exception as error:  # decoders raise every kind
        return reason_for(error)


class Cache:
    """The part of the cache that belongs to one data folder."""

    def __init__(self, cache_dir: str | None, dataset_dir: str) -> None:
        root = cache_root(cache_dir)
        if root.resolve().is_relative_to(Path(dataset_dir).resolve()):
            raise InputError(
                f"The cache {root} would lie inside dataset_dir, which is never written to. Set cache_dir."
            )
        self.folder = root / digest(LAYOUT, dataset_dir)
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the cache in {root}: {error.strerror}. Set cache_dir.") from error

    def recall(self, key: str) -> Any:
        path = self.folder / f"{key}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def note(self, key: str, value: Any) -> None:
        with atomic(self.folder / f"{key}.json", 0o600) as file:
            file.write(json.dumps(value).encode())

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        value = self.recall(key)
        if value is None:
            self.note(key, value := compute())
        return value

    def decode(self, cases: pd.Series, preprocess: Preprocess, workers: int | None) -> pd.DataFrame:
        """For each case its `segment`, `slot`, `content` and `shape`, or else its `problem`."""
        with FileLock(
            self.folder / f"{digest(preprocess)}.lock", mode=0o600
        ):  # so that other ranks and runs wait for the result
            return self._decode_missing(cases, preprocess, workers)

    def _decode_missing(self, cases: pd.Series, preprocess: Preprocess, workers: int | None) -> pd.DataFrame:
        prefix = digest(preprocess)
        keys = cases.map(key_of)
        index = self._index(prefix)
        missing = ~keys.isin(index.keys())
        problems, waiting = {}, {}
        chunk = decoding_chunk(len(preprocess.size))
        results = parallel_map(partial(_decode, preprocess), list(cases[missing]), workers, "Decoding", chunk)
        for result, key in zip(results, keys[missing], strict=True):
            if isinstance(result, str):
                problems[key] = result
                continue
            waiting[key] = result
            if len(waiting) >= min(SEGMENT_CASES, SEGMENT_BYTES / result.pixels.nbytes):
                self._write(prefix, waiting)
        if waiting:
            self._write(prefix, waiting)
        index = self._index(prefix) if missing.any() else index
        rows = [index.get(key, ("", 0, "", "")) for key in keys]
        found = pd.DataFrame(rows, cases.index, ["segment", "slot", "content", "shape"])
        return found.assign(problem=[problems.get(key, "") for key in keys])

    def _index(self, prefix: str) -> dict[str, tuple[str, int, str, str]]:
        index = {}
        for path in sorted(self.folder.glob(f"{prefix}-*.json")):
            segment = str(path.with_suffix(""))
            for slot, (key, content, shape) in enumerate(self.recall(path.stem)):
                index[key] = (segment, slot, content, shape)
        return index

    def _write(self, prefix: str, waiting: dict[str, Decoded]) -> None:
        name = f"{prefix}-{uuid.uuid4().hex}"
        for part in ("pixels", "thumbnail"):
            with atomic(self.folder / f"{name}.{part}.npy", 0o600) as file:
                np.save(file, np.stack([getattr(case, part) for case in waiting.values()]))
        self.note(name, [(key, case.content, case.shape) for key, case in waiting.items()])  # last: it makes them count
        waiting.clear()


def read_cached(segments: np.ndarray, slots: np.ndarray, part: str = "pixels") -> np.ndarray:
    """Segments are mapped only while they are read, so that memory does not fill with the data."""
    rows = None
    for segment in set(segments):
        stored, wanted = np.load(f"{segment}.{part}.npy", mmap_mode="r"), segments == segment
        rows = np.empty((len(slots), *stored.shape[1:]), stored.dtype) if rows is None else rows
        rows[wanted] = stored[slots[wanted]]
    assert rows is not None
    return rows
