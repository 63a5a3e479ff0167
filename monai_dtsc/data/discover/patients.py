"""Whose case is this?"""

import re
import unicodedata

import pandas as pd

from monai_dtsc.errors import InputError

NO_PATTERN = "none"  # as patient_pattern: take no folder or file name for a likely patient
ID_COLUMNS = ("listed", "named", "tagged")  # a patient's id in the table, in the file's name, and in its DICOM header
_CONVENTIONS = re.compile(
    r"(?<![a-z0-9])(sub-[a-z0-9]+)"  # BIDS
    r"|(?<!\d)(\d{3}_S_\d{4,5})(?!\d)"  # ADNI
    r"|(?<![a-z0-9])(OAS[12]_\d{4}|OAS[34]\d{4})",  # OASIS
    re.IGNORECASE,
)
# Kermany's chest X-rays: ids restart in each subtype, and in the test folder. Its val folder was cut from train.
_KERMANY = re.compile(r"(?:^|/)(?:person(\d+)_(bacteria|virus)_[\d_]+|((?:NORMAL2-)?IM-\d{4})-[\d-]+)\.jpe?g$")
_PLACEHOLDERS = re.compile(r"|anon|anonymous|anonymi[sz]ed|unknown|none|null|nan|#?n/?a|missing|removed|[-?_.*x]+")


def canonical_id(text: str) -> str:
    """Return one spelling for all the ways in which people and spreadsheets write a patient's id.

    Letter case, spaces, punctuation, leading zeros and the formatting of a whole number do not count, so `00012`, `12`
    and `12.0` give `12`, and `P 01` and `p-1` give `p1`. Two numbers stay apart: `1-23` is not `12-3`. Text with no
    letter or digit gives "", which is nobody's id. The result is for comparing, and is its own canonical form.
    """
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    if whole := re.fullmatch(r"(\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.0*|,00?)?", text):
        text = re.sub(r"\D", "", whole[1])
    text = re.sub(r"(?<=\d)[\W_]+(?=\d)", "-", text)
    text = re.sub(r"(?<!\d)[\W_]+|[\W_]+(?!\d)", "", text)
    return re.sub(r"(?<!\d)0+(?=\d)", "", text)


def patient_in_name(path: str, pattern: str | None) -> str:
    if pattern is None and (found := _KERMANY.search(path)):
        side = "test" if "test" in path.lower().split("/") else "train"
        return f"{side}-{found[3] or f'{found[2]}-{found[1]}'}"
    found = re.search(pattern or _CONVENTIONS, path)
    return "" if found is None else "-".join(filter(None, found.groups())) or found[0]


def named_patients(paths: pd.Series, pattern: str | None) -> list[str]:
    """Return the id in each case's first path, or "", by the user's pattern or else by a known convention."""
    if pattern == NO_PATTERN:
        pattern = None
    names = [patient_in_name(files[0], pattern) for files in paths]
    if pattern and names and not any(names):
        raise InputError(f"patient_pattern {pattern} matches no path, such as {paths.iloc[0][0]}. Correct it.")
    return names


def real_ids(ids: pd.Series) -> pd.Series:
    """Blank the placeholders among the ids. The only id in the data is one too, if most cases have it."""
    ids = ids.where([not _PLACEHOLDERS.fullmatch(text.lower()) for text in ids], "")
    given = ids[ids != ""]
    return ids.where(ids == "", "") if given.nunique() == 1 and len(given) > max(1, len(ids) / 2) else ids
