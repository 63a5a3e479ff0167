"""From a folder to a table of cases, before any label is read."""

import logging
import os
from collections import Counter
from functools import partial
from pathlib import Path

import pandas as pd
from pydicom.datadict import keyword_dict

from monai_dtsc.data.cache import Cache, digest, stamp
from monai_dtsc.data.discover.selection import Rule, Selection
from monai_dtsc.data.parallel import parallel_map
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.tables import TABLE_ENDINGS
from monai_dtsc.errors import some, unknown
from monai_dtsc.io.cases import TAGS, Files, Tags, tags_of

log = logging.getLogger(__name__)


def tag_named(name: str) -> str:
    keywords = {keyword.lower(): keyword for keyword in keyword_dict}
    if name.replace(" ", "").lower() not in keywords:
        raise unknown("DICOM tag", name, keyword_dict)
    return keywords[name.replace(" ", "").lower()]


def _headers(
    root: Path, paths: list[str], names: list[str], settings: ReadSettings, cache: Cache | None
) -> dict[str, Tags | None]:
    """The tags of each file, or None for one that is no image."""
    key = digest("headers", names, settings.decoder)
    known = (cache and paths and cache.recall(key)) or {}
    stamps = {path: stamp(os.path.join(root, path)) for path in paths}
    stale = [path for path in paths if path not in known or known[path][0] != stamps[path]]
    found = parallel_map(partial(tags_of, root, names, settings.decoder), stale, settings.workers, "Headers", 256)
    for tags, path in zip(found, stale, strict=True):
        known[path] = [stamps[path], tags]
    if cache and stale:
        cache.note(key, known)
    return {path: known[path][1] for path in paths}


def find_cases(root: Path, paths: list[str], settings: ReadSettings, cache: Cache | None) -> pd.DataFrame:
    """A row for each file or DICOM series: `image` (its name), `paths`, `sources`, `tags`, and whether it is `kept`."""
    selection = Selection(settings, paths)
    wanted = {rule.tag for rule in selection.rules if rule.tag}
    wanted |= {tag_named(rule.field) for rule in map(Rule, settings.sequences) if rule.field}
    names = sorted({*TAGS, *wanted, *([tag_named(settings.match_tag)] if settings.match_tag else [])})
    files = Files(root, paths, settings.spatial_dims, settings.decoder)
    headers = _headers(root, files.with_headers, names, settings, cache)
    ignored = Counter(Path(path).suffix or "no ending" for path, tags in headers.items() if tags is None)
    for ending in (*TABLE_ENDINGS, ".npz", ".raw", ".zraw"):
        del ignored[ending]
    if ignored:
        log.info(f"Not images: {some((f'{count} x {ending}' for ending, count in ignored.most_common()), 6)}.")
    return files.cases(headers, selection.keeps_file)
