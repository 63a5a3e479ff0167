"""From a folder to a table of cases, before any label is read."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
from pydicom.datadict import keyword_dict

from monai_dtsc.data.cache import Cache, digest, stamp
from monai_dtsc.data.discover.selection import Rule, Selection
from monai_dtsc.data.parallel import parallel_map
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.tables import TABLE_ENDINGS
from monai_dtsc.errors import InputError, some, unknown
from monai_dtsc.io.dicom.headers import read_tags
from monai_dtsc.io.readers import READERS, ending_of, is_analyze_header, partner_of
from monai_dtsc.io.scan import FRAME, Source

log = logging.getLogger(__name__)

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


def tag_named(name: str) -> str:
    keywords = {keyword.lower(): keyword for keyword in keyword_dict}
    if name.replace(" ", "").lower() not in keywords:
        raise unknown("DICOM tag", name, keyword_dict)
    return keywords[name.replace(" ", "").lower()]


def _read_tags(root: Path, names: Sequence[str], decoder: int, path: str) -> Tags | None:
    return read_tags(os.path.join(root, path), names, ending_of(path) in DICOM_ENDINGS, decoder)


def _headers(
    root: Path, paths: list[str], names: list[str], settings: ReadSettings, cache: Cache | None
) -> dict[str, Tags | None]:
    """The tags of each file, or None for one that is no image."""
    key = digest("headers", names, settings.decoder)
    known = (cache and paths and cache.recall(key)) or {}
    stamps = {path: stamp(os.path.join(root, path)) for path in paths}
    stale = [path for path in paths if path not in known or known[path][0] != stamps[path]]
    found = parallel_map(partial(_read_tags, root, names, settings.decoder), stale, settings.workers, "Headers", 256)
    for tags, path in zip(found, stale, strict=True):
        known[path] = [stamps[path], tags]
    if cache and stale:
        cache.note(key, known)
    return {path: known[path][1] for path in paths}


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


def _series_of(path: str, tags: Tags, settings: ReadSettings) -> tuple[object, ...]:
    """What the files of one case share. For a file that is a case by itself, that is its path."""
    placed = tags.get("Modality") in ("CT", "MR", "PT") and tags.get("ImagePositionPatient")
    part_of = tags.get("ConcatenationUID") if settings.decoder > 1 else None  # an enhanced image in several files
    if settings.spatial_dims != 2 and placed and (part_of or tags.get("NumberOfFrames", "1") in ("", "1")):
        return os.path.dirname(path), tags.get("SeriesInstanceUID"), tags["content"], part_of
    return (path,)


def _frames_as_cases(tags: Tags, settings: ReadSettings) -> int:
    """How many cases the slices of an enhanced file make, or 0 if the file stays whole."""
    count = tags.get("NumberOfFrames", "")
    if settings.spatial_dims != 2 or settings.decoder == 1 or not tags.get("ImagePositionPatient"):
        return 0
    return int(count) if count.isdecimal() and 1 < int(count) <= MAX_FRAMES else 0


def find_cases(root: Path, paths: list[str], settings: ReadSettings, cache: Cache | None) -> pd.DataFrame:
    """A row for each file or DICOM series: `image` (its name), `paths`, `sources`, `tags`, and whether it is `kept`."""
    selection = Selection(settings, paths)
    wanted = {rule.tag for rule in selection.rules if rule.tag}
    wanted |= {tag_named(rule.field) for rule in map(Rule, settings.sequences) if rule.field}
    names = sorted({*TAGS, *wanted, *([tag_named(settings.match_tag)] if settings.match_tag else [])})
    pairs = _analyze_pairs(root, paths) if settings.decoder > 1 else {}
    headers_of = {pixel_file: header for header, pixel_file in pairs.items()}
    paths = list(dict.fromkeys(headers_of.get(path, path) for path in paths))
    others = [path for path in paths if ending_of(path) not in _KNOWN_BY_ENDING and path not in pairs]
    headers = _headers(root, others, names, settings, cache)
    ignored = Counter(Path(path).suffix or "no ending" for path, tags in headers.items() if tags is None)
    for ending in (*TABLE_ENDINGS, ".npz", ".raw", ".zraw"):
        del ignored[ending]
    if ignored:
        log.info(f"Not images: {some((f'{count} x {ending}' for ending, count in ignored.most_common()), 6)}.")

    members: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for path in paths:
        tags = headers.get(path, {})
        if tags is None:
            continue
        kept = selection.keeps_file(path, tags)
        members[(kept, *_series_of(path, tags, settings))].append(path)

    in_folder = Counter(os.path.dirname(group[0]) for group in members.values())
    rows = []
    for key, group in members.items():
        folder = os.path.dirname(group[0])
        name = folder if len(group) > 1 and folder and in_folder[folder] == 1 else group[0]
        files, tags = tuple(os.path.join(root, path) for path in group), headers.get(group[0]) or {}
        if frames := _frames_as_cases(tags, settings):
            for frame in range(frames):
                rows.append((f"{name}/{frame + 1:04d}", group, (Source(files, (FRAME, frame)),), tags, key[0]))
        else:
            rows.append((name, [*group, pairs[name]] if name in pairs else group, (Source(files),), tags, key[0]))
    return pd.DataFrame(rows, columns=["image", "paths", "sources", "tags", "kept"], dtype=object).astype(
        {"kept": bool}
    )
