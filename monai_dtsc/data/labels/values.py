"""What the joined tables say of each case: its label, patient, side and other columns."""

import logging
from collections.abc import Sequence

import pandas as pd

from monai_dtsc.data.labels.joining import Joined
from monai_dtsc.data.labels.marks import findings_in, means_no_finding
from monai_dtsc.data.labels.matching import plain_id
from monai_dtsc.data.labels.merging import merge_rows, with_unknown
from monai_dtsc.data.labels.spelling import Spelling
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.errors import InputError, some

log = logging.getLogger(__name__)


def _agreed(cells: pd.Series) -> tuple[pd.Series, pd.Index]:
    """The value of each case whose filled rows agree, and the cases whose rows do not."""
    cells = cells[cells != ""]
    if cells.index.is_unique:
        return cells, cells.index[:0]
    cells = cells[~pd.DataFrame({"case": cells.index, "cell": cells.to_numpy()}).duplicated().to_numpy()]
    torn = cells.index.duplicated(keep=False)
    return cells[~torn], cells.index[torn]


def _conflict(case: int, image: str, what: str, joined: list[Joined]) -> InputError:
    rows = [f"{each.table.name}, row {row}" for each in joined for row in each.case_of.index[each.case_of == case]]
    return InputError(f"{some(rows, 4)} disagree about the {what} of {image}. Correct or remove one.")


def case_columns(joined: list[Joined], cases: pd.DataFrame) -> pd.DataFrame:
    """What the tables say of each case, apart from its label: listed (its patient), split, and "column:NAME".

    Where several tables have a column, the first that is filled in wins. `cases` is indexed by position.
    """
    columns: dict[str, pd.Series] = {}

    def add(name: str, cells: pd.Series) -> None:
        values = _agreed(cells)[0].reindex(cases.index, fill_value="").astype(object)
        columns[name] = columns[name].where(columns[name] != "", values) if name in columns else values

    for each in joined:
        table = each.table
        if patient := table.roles.get("patient"):
            ids = each.by_case(table.cells[patient])
            if len(torn := _agreed(ids.map(plain_id))[1]):
                raise _conflict(torn[0], cases["image"][torn[0]], "patient", [each])
            ids = ids[ids != ""]
            ids = ids[~ids.index.duplicated()]
            if "listed" in columns and (columns["listed"][ids.index] != "").any():
                add(f"column:{patient}", ids)
            add("listed", ids)
        for column in table.others:
            add(f"column:{column}", each.by_case(table.cells[column]))
        if "_visit" in table.cells:
            add("visit", each.by_case(table.cells["_visit"]))
            add("sequence", each.by_case(table.cells.groupby("_visit").cumcount().astype(str)))
    if sided := [each for each in joined if each.table.sides is not None]:
        sides = pd.concat([each.by_case(each.table.sides) for each in sided])
        if len(torn := _agreed(sides)[1]):
            raise _conflict(torn[0], cases["image"][torn[0]], "split", sided)
        add("split", sides)
        add("split", cases["split"])
    listed = pd.concat([each.case_of for each in joined])
    return pd.DataFrame(columns, cases.index).assign(in_table=cases.index.isin(listed))


def case_labels(
    joined: list[Joined], cases: pd.DataFrame, multi_label: bool, settings: ReadSettings, known: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Each kept case's `label` (None if its class is dropped) and `written` label, and every label in the tables.

    A finding that a table has no column for is unknown in that table's rows.
    """
    frames, all_written = [], []
    for each in joined:
        table = each.table
        written = table.labels(settings, multi_label)
        all_written += [*written.unique(), *(table.label_columns if table.has_marks else ())]
        reader = table.cells[table.roles["reader"]] if "reader" in table.roles else ""
        adds_up = not table.has_marks and (table.by != "patient" or "reader" in table.roles)
        name = table.name if sum(other.table.name == table.name for other in joined) == 1 else str(table.path)
        rows = pd.DataFrame({"written": written, "table": name, "row": written.index, "reader": reader})
        rows = rows.assign(adds_up=adds_up).loc[each.case_of.index].assign(case=each.case_of.to_numpy())
        frames.append(rows[cases["kept"].to_numpy()[rows["case"]]].reset_index(drop=True))

    spelling = Spelling(pd.concat([rows["written"] for rows in frames]), multi_label, settings.classes, known)
    if (multi_label or not known) and not all(each.table.has_marks for each in joined):
        spelling.refuse_doubtful(some(each.table.name for each in joined))
    for rows in frames:
        rows["label"] = spelling(rows["written"])
        healthy = [label for label in rows["written"].unique() if means_no_finding(label, settings)]
        rows["no_finding"] = rows["written"].isin(healthy)
    if multi_label:
        findings = {name for rows in frames for label in rows["label"].unique() for name in findings_in(label)[0]}
        for each, rows in zip(joined, frames, strict=True):
            if each.table.has_marks:
                lacking = {*findings, *known} - {spelling.name(column) for column in each.table.label_columns}
                if lacking:
                    log.warning(f"{each.table.name} has no column for {some(sorted(lacking), 8)}: unknown in its rows.")
                rows["label"] = with_unknown(rows["label"], lacking)
    rows = pd.concat(frames, ignore_index=True)
    labels = merge_rows(rows, cases["image"].to_numpy(), multi_label, settings).reindex(cases.index, fill_value="")
    written = rows.drop_duplicates("case").set_index("case")["written"].reindex(cases.index, fill_value="")
    return pd.DataFrame({"label": labels, "written": written}, dtype=object), all_written
