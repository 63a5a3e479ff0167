"""Decoding each file once.

The cache is a set of segments that are written whole and never changed, so builds that are interrupted or run at the
same time cannot spoil it. An entry is found by its files' paths, sizes and times. Every file has a checksum, and one
that is damaged counts as absent, so that it is made again.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock

from monai_dtsc.cache_folder import cache_root
from monai_dtsc.data.case_facts import CaseFacts, facts_of
from monai_dtsc.data.near_copies import thumbnail
from monai_dtsc.data.parallel import decoding_chunk, parallel_map
from monai_dtsc.errors import InputError, RunError, reason_for
from monai_dtsc.io.readers import partner_of
from monai_dtsc.io.scan import Scan, Source
from monai_dtsc.storage import atomic
from monai_dtsc.transforms.preprocess import Preprocess

LAYOUT = 2  # raise it when the cache's files change their form
SEGMENT_BYTES, SEGMENT_CASES = 2**27, 8192
_PARTS = ("pixels", "thumbnail")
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
    if file.lower().endswith(".hdr"):
        beside = stamp(partner_of(file))
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, *beside]


class Decoded(NamedTuple):
    pixels: np.ndarray
    thumbnail: np.ndarray
    content: str  # equal for identical pixels, whatever the file's format
    shape: str
    facts: CaseFacts


class Failed(NamedTuple):
    problem: str
    facts: CaseFacts | None  # known if the case was read, but does not suit the preprocessing


class Entry(NamedTuple):
    """Where a decoded case is kept, and what is known about it."""

    segment: str = ""
    slot: int = 0
    content: str = ""
    shape: str = ""
    facts: CaseFacts | None = None
    problem: str = ""


def _levels(scan: Scan) -> np.ndarray:
    """The scan's values from 0 to 1023, so that bit depth and rescaling make no difference."""
    values = scan.values.astype(np.float32, order="C")
    values -= values.min()
    values *= 1023 / (values.max() or 1)
    return values


def _fingerprint(levels: np.ndarray) -> str:
    whole = (levels + 0.4321).astype(np.uint16)  # no ratio of whole numbers ties at .4321
    return hashlib.sha256(whole.data).hexdigest()[:24]


def content_of(scan: Scan) -> str:
    """A fingerprint of a loaded case, which is equal for identical pixels whatever the file's format."""
    return _fingerprint(_levels(scan))


def _decode(preprocess: Preprocess, sources: Sequence[Source]) -> Decoded | Failed:
    facts = None
    try:
        scan = preprocess.load(sources)
        facts, levels = facts_of(scan), _levels(scan)
        shape = "x".join(map(str, scan.values.shape[1:]))
        return Decoded(preprocess.compact(scan), thumbnail(levels), _fingerprint(levels), shape, facts)
    except Exception as error:  # decoders raise every kind
        return Failed(reason_for(error), facts)


def _checksum(path: Path) -> int | None:
    """None if the file cannot be read."""
    total = 0
    try:
        with open(path, "rb") as file:
            while block := file.read(2**20):
                total = zlib.crc32(block, total)
    except OSError:
        return None
    return total


def _discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _entries(segment: str, cases: dict[str, Any]) -> dict[str, Entry]:
    return {
        key: Entry(segment, slot, content, shape, CaseFacts(*facts))
        for slot, (key, (content, shape, facts)) in enumerate(cases.items())
    }


class Cache:
    """The part of the cache that belongs to one data folder."""

    def __init__(self, cache_dir: str | None, dataset_dir: str) -> None:
        root, data = cache_root(cache_dir), Path(dataset_dir)
        if root.resolve().is_relative_to(data.resolve()):
            raise InputError(
                f"The cache {root} would lie inside dataset_dir, which is never written to. Set cache_dir."
            )
        self.folder = root / digest(LAYOUT, str(data.resolve()))
        self._data_folder = os.path.join(data if data.is_dir() else data.parent, "")
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            if self.folder.is_file():
                self.folder.unlink()
            self.folder.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the cache in {root}: {error.strerror}. Set cache_dir.") from error

    def key_of(self, sources: Sequence[Source]) -> str:
        """What finds a case's entry, however the path to the data folder is spelled."""
        return digest(
            [
                (source.member, [(file.removeprefix(self._data_folder), stamp(file)) for file in source.files])
                for source in sources
            ]
        )

    def recall(self, key: str) -> Any:
        """The value that was noted under `key`, or None if there is none or it is damaged."""
        try:
            checksum, _, text = (self.folder / f"{key}.note").read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(text) if checksum == b"%d" % zlib.crc32(key.encode() + text) else None

    def note(self, key: str, value: Any) -> None:
        """Keep a value as JSON, under a line with its checksum."""
        path, text = self.folder / f"{key}.note", json.dumps(value).encode()
        if path.is_dir():
            _discard(path)
        with atomic(path, 0o600) as file:
            file.write(b"%d\n%s" % (zlib.crc32(key.encode() + text), text))

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        value = self.recall(key)
        if value is None:
            self.note(key, value := compute())
        return value

    def decode(self, cases: pd.Series, preprocess: Preprocess, workers: int | None) -> pd.DataFrame:
        """For each case its `segment`, `slot`, `content`, `shape` and `facts`, or else its `problem`."""
        prefix, keys = digest(preprocess), [self.key_of(sources) for sources in cases]
        with self.locked(prefix):
            entries: dict[str, Entry] = {}
            for segment, held in self.sound_segments(prefix, set(keys), _PARTS).items():
                entries |= _entries(segment, held)
            missing = {key: sources for key, sources in zip(keys, cases, strict=True) if key not in entries}
            chunk = decoding_chunk(len(preprocess.size))
            results = parallel_map(partial(_decode, preprocess), list(missing.values()), workers, "Decoding", chunk)
            waiting = {}
            for result, key in zip(results, missing, strict=True):
                if isinstance(result, Failed):
                    entries[key] = Entry(facts=result.facts, problem=result.problem)
                    continue
                waiting[key] = result
                if len(waiting) >= min(SEGMENT_CASES, SEGMENT_BYTES / result.pixels.nbytes):
                    entries |= self._write(prefix, waiting)
                    waiting = {}
            if waiting:
                entries |= self._write(prefix, waiting)
        return pd.DataFrame([entries[key] for key in keys], cases.index, list(Entry._fields))

    def _write(self, prefix: str, decoded: dict[str, Decoded]) -> dict[str, Entry]:
        arrays = {part: np.stack([getattr(case, part) for case in decoded.values()]) for part in _PARTS}
        cases = {key: (case.content, case.shape, case.facts) for key, case in decoded.items()}
        return _entries(self.write_segment(prefix, cases, arrays), cases)

    def locked(self, prefix: str) -> FileLock:
        """Hold this to find or write the segments with a prefix, so that other ranks and runs wait for the result."""
        return FileLock(self.folder / f"{prefix}.lock", mode=0o600)

    def sound_segments(self, prefix: str, wanted: set[str], parts: Iterable[str]) -> dict[str, dict[str, Any]]:
        """The cases of each sound segment that holds a wanted one. Damaged and unfinished segments are deleted."""
        segments = {}
        for name in sorted({path.name.partition(".")[0] for path in self.folder.glob(f"{prefix}-*")}):
            index = self.recall(name)
            if index and wanted.isdisjoint(index["cases"]):
                continue
            if index and index["checksums"] == self._checksums(name, parts):
                segments[str(self.folder / name)] = index["cases"]
            else:
                for path in self.folder.glob(f"{name}.*"):
                    _discard(path)
        return segments

    def write_segment(self, prefix: str, cases: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
        """Store arrays with a row for each of `cases`, and return the segment, as `read_cached` takes it."""
        name = f"{prefix}-{uuid.uuid4().hex}"
        for part, array in arrays.items():
            with atomic(self.folder / f"{name}.{part}.npy", 0o600) as file:
                np.save(file, array)
        self.note(name, {"cases": cases, "checksums": self._checksums(name, arrays)})  # this makes the segment count
        return str(self.folder / name)

    def _checksums(self, name: str, parts: Iterable[str]) -> list[int | None]:
        return [_checksum(self.folder / f"{name}.{part}.npy") for part in parts]


def read_cached(segments: np.ndarray, slots: np.ndarray, part: str = "pixels") -> np.ndarray:
    """Segments are mapped only while they are read, so that memory does not fill with the data."""
    rows = None
    for segment in set(segments):
        path, wanted = f"{segment}.{part}.npy", segments == segment
        try:
            stored = np.load(path, mmap_mode="r")
            rows = np.empty((len(slots), *stored.shape[1:]), stored.dtype) if rows is None else rows
            rows[wanted] = stored[slots[wanted]]
        except (OSError, ValueError, EOFError, IndexError) as error:
            raise RunError(
                f"The cache file {path} was deleted or damaged during the run. Run the same command again."
            ) from error
    assert rows is not None
    return rows
