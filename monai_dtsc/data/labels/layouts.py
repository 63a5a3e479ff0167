"""Published data sets whose tables are not one row a case, or are known by their names."""

import re
from pathlib import Path

import pandas as pd

from monai_dtsc.data.labels.tables import read_cells, simple
from monai_dtsc.errors import InputError

PUBLISHED = re.compile(
    r"(Data_Entry_2017\w*|ISIC\w+_GroundTruth\w*|HAM10000_metadata|stage_\d_train|train[-_]abnormal)\.csv"
    r"|data(set|list)\.json"
)


def is_mrnet(path: Path) -> bool:
    return bool(re.fullmatch(r"train[-_]abnormal\.csv", path.name))


def read_mrnet(path: Path) -> pd.DataFrame:
    """MRNet keeps a table without a header for each split and finding. Each exam counts as a patient."""
    marks: dict[str, dict[str, str]] = {}
    for file in sorted(path.parent.iterdir()):
        if found := re.fullmatch(r"(?:train|valid)[-_](abnormal|acl|meniscus)\.csv", file.name):
            for number, row in enumerate(read_cells(file)[0], 1):
                if any(row) and (len(row) != 2 or not row[0].isdecimal()):
                    raise InputError(
                        f"{file.name}, row {number}: MRNet's rows are an exam's number and 0 or 1, with no header."
                    )
                if any(row):
                    marks.setdefault(row[0].zfill(4), {})[found[1]] = row[1]
    table = pd.DataFrame.from_dict(marks, "index", dtype=object).fillna("").reset_index(names="patient")
    return table.set_axis(range(1, len(table) + 1))


def widen_rsna(table: pd.DataFrame, path: Path) -> pd.DataFrame | None:
    """RSNA's `ID,Label` has a row for each image and finding, as in ID_0a1b2c_epidural,0. None for any other table."""
    if list(map(simple, table.columns)) != ["id", "label"] or table.empty:
        return None
    parts = table.iloc[:, 0].str.extract(r"^(?P<image>ID_[0-9a-zA-Z]+)_(?P<finding>[a-z]+)$")
    if parts.isna().any(axis=None):
        return None
    long = parts.assign(mark=table.iloc[:, 1]).drop_duplicates()
    if (torn := long.duplicated(["image", "finding"])).any():
        raise InputError(f"{path.name}, row {torn.idxmax()}: it disagrees with an earlier row. Correct or remove one.")
    rows = long.drop_duplicates("image")["image"]
    wide = long.pivot(index="image", columns="finding", values="mark").fillna("").loc[rows]
    return wide.reset_index().set_axis(rows.index).astype(object)
