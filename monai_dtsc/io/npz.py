"""Archives in MedMNIST's layout, read a case at a time so that their size does not decide the memory needed."""

import math
import os
import threading
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from monai_dtsc.errors import InputError

MAX_CASES = 1_000_000
MAX_CASE_VALUES = 2**24  # 256 x 256 x 256, or 4096 x 4096
MAX_CASE_LABELS = 1000
MAX_WHOLE_BYTES = 2**27  # of an array that must be unpacked at once
MAX_RATIO = 500  # MedMNIST's binary shapes pack about 220-fold, and zeros alone 1,000-fold
_SIDES = ("train", "val", "test")


class _Array(NamedTuple):
    """An array in an archive, of which only the header has been read."""

    stream: IO[bytes]
    start: int
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


def _open(archive: zipfile.ZipFile, name: str) -> _Array:
    stream = archive.open(f"{name}.npy")
    first_version = np.lib.format.read_magic(stream) == (1, 0)
    header = (np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0)(stream)
    return _Array(stream, stream.tell(), *header)


def _problem(name: str, array: _Array, packed: int) -> str | None:
    if not array.shape or array.dtype.kind not in ("buif" if name.endswith("images") else "buifU"):
        return "is not an array of numbers. Save it with a row for each case"
    if name.endswith("labels") and math.prod(array.shape[1:]) > MAX_CASE_LABELS:
        return f"is past the limit of {MAX_CASE_LABELS:,} labels a case. Save a class, or a mark for each finding"
    if math.prod(array.shape[1:]) > MAX_CASE_VALUES:
        return f"is past the limit of {MAX_CASE_VALUES:,} values a case in an .npz. Downsample the cases"
    if array.size <= MAX_WHOLE_BYTES:
        return None
    if name.endswith("labels"):
        return f"is past the limit of {MAX_WHOLE_BYTES:,} bytes of labels. Save fewer cases, or a smaller type"
    if array.fortran_order:
        return f"is past the limit of {MAX_WHOLE_BYTES:,} bytes in Fortran order. Save it with numpy.ascontiguousarray"
    if array.size > MAX_RATIO * packed:
        return f"is past the limit of {MAX_RATIO} times its packed size. If it is sound, save it with numpy.savez"
    return None


def check_archive(file: Path) -> None:
    """Refuse, from its headers alone, an archive that is not in MedMNIST's layout or is past the limits."""
    names = [f"{side}_{part}" for side in _SIDES for part in ("images", "labels")]
    try:
        with zipfile.ZipFile(file) as archive:
            arrays = {name: _open(archive, name) for name in names}
            packed = {name: archive.getinfo(f"{name}.npy").compress_size for name in names}
    except Exception as error:  # a damaged archive raises many kinds
        raise InputError(f"{file} is not a MedMNIST file: it needs the arrays {', '.join(names)}.") from error
    for name, array in arrays.items():
        if problem := _problem(name, array, packed[name]):
            raise InputError(f"{file}: {name}, of shape {array.shape}, {problem}.")
    counts = {name: array.shape[0] for name, array in arrays.items()}
    for side in _SIDES:
        images, labels = counts[f"{side}_images"], counts[f"{side}_labels"]
        if images != labels:
            raise InputError(
                f"{file} has {images:,} {side}_images and {labels:,} {side}_labels. Save a label for each."
            )
    total = sum(counts[f"{side}_images"] for side in _SIDES)
    if total > MAX_CASES:
        raise InputError(f"{file} has {total:,} cases, which is past the limit of {MAX_CASES:,}. Save fewer.")


@lru_cache(maxsize=1)
def _keep_open(file: str, name: str, changed: int, reader: tuple[int, int]) -> _Array | np.ndarray:
    """`reader` is the process and the thread, since each needs a place of its own in the stream."""
    with zipfile.ZipFile(file) as archive:
        array = _open(archive, name)
    if not array.fortran_order:
        return array
    return np.frombuffer(array.stream.read(), array.dtype).reshape(array.shape, order="F")  # its rows are interleaved


def read_row(file: str, name: str, row: int) -> np.ndarray:
    """One case of an array. Rows that are asked for in order unpack the array once."""
    array = _keep_open(file, name, os.stat(file).st_ctime_ns, (os.getpid(), threading.get_ident()))
    if isinstance(array, np.ndarray):
        return array[row]
    row_size = array.size // array.shape[0]
    array.stream.seek(array.start + row * row_size)
    return np.frombuffer(array.stream.read(row_size), array.dtype).reshape(array.shape[1:])
