"""Which files in a folder make a case: a picture, a volume, a DICOM series, or one frame of a file."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from monai_dtsc.errors import InputError
from monai_dtsc.io.dicom.headers import read_tags
from monai_dtsc.io.readers import READERS, ending_of, is_analyze_header, partner_of
from monai_dtsc.io.scan import FRAME, Source

ID_TAGS = ("AccessionNumber", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "PatientID")
TAGS = (
    *ID_TAGS,
    "Modality",
    "ViewPosition",
    "SeriesDescription",
    "ImageType",
    "ImagePositionPatient",
    "NumberOfFrames",
    "ConcatenationUID",
)
DICOM_ENDINGS = (".dcm", ".dicom", ".ima")
_KNOWN_BY_ENDING = READERS.keys() - {".hdr"}  # other formats use that one too
MAX_FRAMES = 100_000  # of a file whose frames become cases
_STRAY = {"__macosx", "thumbs.db", "dicomdir", "desktop.ini", "$recycle.bin", "@eadir"}
Tags = Mapping[str, str]


def list_files(root: Path) -> list[str]:
    """Paths from `root`, sorted, without hidden and system files. Links are followed, but not in circles."""
    found: list[str] = []

    def visit(folder: str, prefix: str, above: set[str]) -> None:
        real = os.path.realpath(folder)
        if real in above:
            return
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise InputError(f"Cannot list {folder}: {error.strerror}. Fix its permissions, or move it.") from error
        for entry in entries:
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _STRAY:
                continue
            if entry.is_dir():
                visit(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                found.append(prefix + entry.name)

    visit(str(root), "", set())
    return sorted(found)


def tags_of(root: Path, names: Sequence[str], decoder: int, path: str) -> Tags | None:
    """The named DICOM tags of a file under `root`, or None if it is no image."""
    return read_tags(os.path.join(root, path), names, ending_of(path) in DICOM_ENDINGS, decoder)


def _analyze_pairs(root: Path, paths: list[str]) -> dict[str, str]:
    """The .img of each Analyze or NIfTI .hdr. Either of the two in `paths` stands for the pair."""
    headers = [path for path in paths if ending_of(path) == ".hdr"]
    headers += [
        header for path in paths if ending_of(path) == ".img" and (root / (header := partner_of(path))).exists()
    ]
    return {
        header: partner_of(header)
        for header in headers
        if (root / partner_of(header)).exists() or is_analyze_header(root / header)
    }


class Files:
    """The files at `paths` under `root`. Read the tags of those `with_headers`, and then ask for their `cases`."""

    def __init__(self, root: Path, paths: list[str], spatial_dims: int | None, decoder: int) -> None:
        self.root, self.spatial_dims, self.decoder = root, spatial_dims, decoder
        self.pairs = _analyze_pairs(root, paths) if decoder > 1 else {}
        headers_of = {pixel_file: header for header, pixel_file in self.pairs.items()}
        self.paths = list(dict.fromkeys(headers_of.get(path, path) for path in paths))
        self.with_headers = [
            path for path in self.paths if ending_of(path) not in _KNOWN_BY_ENDING and path not in self.pairs
        ]

    def _series_of(self, path: str, tags: Tags) -> tuple[object, ...]:
        """What the files of one case share. For a file that is a case by itself, that is its path."""
        placed = tags.get("Modality") in ("CT", "MR", "PT") and tags.get("ImagePositionPatient")
        part_of = tags.get("ConcatenationUID") if self.decoder > 1 else None  # an enhanced image in several files
        if self.spatial_dims != 2 and placed and (part_of or tags.get("NumberOfFrames", "1") in ("", "1")):
            return os.path.dirname(path), tags.get("SeriesInstanceUID"), tags["content"], part_of
        return (path,)

    def _frames_as_cases(self, tags: Tags) -> int:
        """How many cases the slices of an enhanced file make, or 0 if the file stays whole."""
        count = tags.get("NumberOfFrames", "")
        if self.spatial_dims != 2 or self.decoder == 1 or not tags.get("ImagePositionPatient"):
            return 0
        return int(count) if count.isdecimal() and 1 < int(count) <= MAX_FRAMES else 0

    def cases(self, headers: Mapping[str, Tags | None], keeps: Callable[[str, Tags], bool]) -> pd.DataFrame:
        """A row for each case: `image` (its name), `paths`, `sources`, `tags`, and whether its files are `kept`."""
        members: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for path in self.paths:
            tags = headers.get(path, {})
            if tags is not None:
                members[(keeps(path, tags), *self._series_of(path, tags))].append(path)

        in_folder = Counter(os.path.dirname(group[0]) for group in members.values())
        rows = []
        for (kept, *_), group in members.items():
            folder = os.path.dirname(group[0])
            name = folder if len(group) > 1 and folder and in_folder[folder] == 1 else group[0]
            files, tags = tuple(os.path.join(self.root, path) for path in group), headers.get(group[0]) or {}
            if frames := self._frames_as_cases(tags):
                for frame in range(frames):
                    rows.append((f"{name}/{frame + 1:04d}", group, (Source(files, (FRAME, frame)),), tags, kept))
            else:
                paths = [*group, self.pairs[name]] if name in self.pairs else group
                rows.append((name, paths, (Source(files),), tags, kept))
        columns = ["image", "paths", "sources", "tags", "kept"]
        return pd.DataFrame(rows, columns=columns, dtype=object).astype({"kept": bool})


def uids_of(cases: pd.DataFrame) -> pd.DataFrame:
    """The columns of predictions.csv that name each DICOM case, or no columns if none of the cases is DICOM.

    A case of several files is no one instance, and a case of several sequences is no one series.
    """
    rows = []
    for tags, sources in zip(cases["tags"], cases["sources"], strict=True):
        one_series = len(sources) == 1
        one_file = one_series and len(sources[0].files) == 1
        series = tags.get("SeriesInstanceUID", "") if one_series else ""
        rows.append((tags.get("StudyInstanceUID", ""), series, tags.get("SOPInstanceUID", "") if one_file else ""))
    uids = pd.DataFrame(rows, cases.index, ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"])
    return uids if any(map(any, rows)) else uids[[]]
