"""From a folder to a table of cases, before any label is read."""

import fnmatch
import logging
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import pydicom
from pydicom.datadict import keyword_dict
from pydicom.misc import is_dicom

from monai_dtsc.data.cache import Cache, digest, stamp
from monai_dtsc.data.labels.tables import TABLE_ENDINGS
from monai_dtsc.data.parallel import parallel_map
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.errors import InputError, some, unknown
from monai_dtsc.io.readers import READERS, ending_of
from monai_dtsc.io.scan import Source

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
)
DICOM_ENDINGS = (".dcm", ".dicom", ".ima")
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


class Rule:
    """`Tag=pattern`, or a pattern for a case's path or any one name in it. Letter case does not matter."""

    def __init__(self, text: str) -> None:
        name, equals, pattern = text.partition("=")
        self.text = text
        self.tag = tag_named(name) if equals and name.replace(" ", "").isalnum() else None
        self.pattern = (pattern if self.tag else text).strip().rstrip("/").lower()

    def matches(self, path: str, tags: Tags) -> bool:
        whole = (tags.get(self.tag, "") if self.tag else path).lower()
        texts = [whole, *whole.split("\\" if self.tag else "/")]
        return bool(fnmatch.filter(texts, self.pattern)) or (not self.tag and whole.startswith(self.pattern + "/"))


def _read_tags(names: Sequence[str], file: str) -> Tags | None:
    """None for a file that is no image. A broken DICOM file has no tags, and fails by name when it is decoded."""
    try:
        if ending_of(file) not in DICOM_ENDINGS and not is_dicom(file):
            return None
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
            if kind and not kind.is_private and "Image" not in kind.name and "Volume" not in kind.name:
                return None  # a report, a directory, a segmentation
            values = {name: header.get(name) for name in names if header.get(name) is not None}
            many = pydicom.multival.MultiValue
            return {
                name: "\\".join(map(str, v)) if isinstance(v, many) else str(v).strip() for name, v in values.items()
            }
    except Exception:
        return {}


def _headers(files: list[str], names: list[str], workers: int | None, cache: Cache | None) -> list[Tags | None]:
    key = digest("headers", names)
    known = (cache and files and cache.recall(key)) or {}
    stamps = {file: stamp(file) for file in files}
    stale = [file for file in files if file not in known or known[file][0] != stamps[file]]
    for tags, file in zip(parallel_map(partial(_read_tags, names), stale, workers, "Headers", 256), stale, strict=True):
        known[file] = [stamps[file], tags]
    if cache and stale:
        cache.note(key, known)
    return [known[file][1] for file in files]


def find_cases(root: Path, paths: list[str], settings: ReadSettings, cache: Cache | None) -> pd.DataFrame:
    """A row for each file or DICOM series: `image` (its name), `paths`, `sources`, `tags`, and whether it is `kept`."""
    include, exclude, sequences = (
        [Rule(text) for text in texts] for texts in (settings.include, settings.exclude, settings.sequences)
    )
    wanted = {rule.tag for rule in (*include, *exclude, *sequences) if rule.tag}
    names = sorted({*TAGS, *wanted, *([tag_named(settings.match_tag)] if settings.match_tag else [])})
    others = [path for path in paths if ending_of(path) not in READERS]
    files = {path: os.path.join(root, path) for path in paths}
    headers = dict(zip(others, _headers([files[path] for path in others], names, settings.workers, cache), strict=True))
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
        kept = not any(rule.matches(path, tags) for rule in exclude) and all(
            any(rule.matches(path, tags) for rule in include if rule.tag == tag)
            for tag in {rule.tag for rule in include}
        )
        stacks = (
            settings.spatial_dims != 2
            and tags.get("Modality") in ("CT", "MR", "PT")
            and tags.get("ImagePositionPatient")
            and tags.get("NumberOfFrames", "1") in ("", "1")
        )
        series = (os.path.dirname(path), tags.get("SeriesInstanceUID"), "LOCALIZER" in tags.get("ImageType", ""))
        members[(kept, *series) if stacks else (kept, path)].append(path)

    in_folder = Counter(os.path.dirname(group[0]) for group in members.values())
    rows = []
    for key, group in members.items():
        folder = os.path.dirname(group[0])
        name = folder if len(group) > 1 and folder and in_folder[folder] == 1 else group[0]
        rows.append((name, group, (Source(tuple(files[path] for path in group)),), headers.get(group[0]) or {}, key[0]))
    return pd.DataFrame(rows, columns=["image", "paths", "sources", "tags", "kept"], dtype=object).astype(
        {"kept": bool}
    )
