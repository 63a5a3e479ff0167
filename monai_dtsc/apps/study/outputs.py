"""A study's table as CSV, Markdown, LaTeX and a page with curves."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from monai_dtsc.apps.study.plan import BOUND, Study
from monai_dtsc.data.tables import write_table
from monai_dtsc.reports.charts import chart
from monai_dtsc.reports.pages import markdown_text, write_page
from monai_dtsc.storage import write_text

_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "auprc": "AUPRC",
    "f1": "F1",
    "pooled_auc": "pooled AUC",
}
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}
_METHOD = {
    "val": "Each run chose its weights on this validation data, so all scores are a little high. "
    "The spread is over seeds; it leaves out the luck of which cases are in the split.",
    "test": "The spread is over seeds; it leaves out the luck of which cases are in the split.",
    "folds": "The spread is over folds and seeds. The test counts each fold once, with its mean over the seeds, and is "
    "corrected for the overlap of the folds' training data.",
}


def _number(value: Any, form: str, scale: float = 1) -> str:
    return "" if pd.isna(value) else format(scale * value, form)


def _cells(table: pd.DataFrame, metric: str) -> list[list[str]]:
    """The header and the rows, with scores in percent."""
    shown = [name for name in _TITLES if name in ("accuracy", "auc", "f1", "pooled_auc", metric) and name in table]
    rows = [
        [
            "method",
            "labels",
            "train / val labels",
            "runs",
            *(_TITLES[name] for name in shown),
            f"{_TITLES[metric]} gain (95% interval)",
            "p",
            "seconds",
            "peak MB",
        ]
    ]
    for row in table.to_dict("records"):
        gain = _number(row.get("difference"), "+.1f", 100)
        gain += "" if pd.isna(row.get("low")) else f" ({100 * row['low']:+.1f} to {100 * row['high']:+.1f})"
        rows.append(
            [
                " ".join(filter(None, [row["method"], row["setting"]])),
                f"{100 * row['label_fraction']:g}%",
                f"{row['labeled_train']:.0f} / {row['labeled_val']:.0f}",
                f"{row['runs']} ({row['collapsed']} collapsed)" if row["collapsed"] else str(row["runs"]),
                *(
                    " ± ".join(filter(None, (_number(row[key], ".1f", 100) for key in (name, f"{name}_sd"))))
                    for name in shown
                ),
                gain,
                _number(row.get("p_holm"), ".3f"),
                _number(row["training_seconds"], ".0f"),
                _number(row["peak_memory_mb"], ".0f"),
            ]
        )
    return rows


def _latex(text: str) -> str:
    return re.sub(r"[\\~^<>|±&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), text)


def _curve(table: pd.DataFrame, along: str, others: list[str], metric: str) -> str:
    """The score against one column, with a line for each method and each value of the `others` that vary."""
    steps = list(dict.fromkeys(table[along].dropna()))
    steps = sorted(steps) if along == "label_fraction" else steps
    varying = [name for name in others if table[name][table["method"] != BOUND].nunique() > 1]

    def draw(axes: Axes) -> dict[str, Any]:
        axes.set_xticks(
            range(len(steps)), [f"{100 * step:g}%" if along == "label_fraction" else step for step in steps]
        )
        drawn: dict[str, Any] = {}
        for key, rows in table.groupby(["method", *varying], sort=False, dropna=False):
            name = " ".join(str(part) for part in key if not pd.isna(part))
            if rows[along].isna().all():  # a baseline, which the key does not touch
                drawn[name] = axes.plot([0, len(steps) - 1], [rows[metric].mean()] * 2, "--")[0]
            else:
                rows = rows.assign(place=rows[along].map(steps.index)).sort_values("place")
                drawn[name] = axes.errorbar(
                    rows["place"], rows[metric], rows[f"{metric}_sd"].fillna(0), marker="o", capsize=3
                )
        return drawn

    return chart(
        draw,
        "share of the labels" if along == "label_fraction" else along.removeprefix("method_args#"),
        _TITLES[metric],
    )


def write_outputs(
    folder: Path, stem: str, table: pd.DataFrame, verdict: str, notes: list[str], study: Study, side: str
) -> str:
    """Returns the Markdown."""
    cells = _cells(table, study.metric)
    method = (
        "Scores are in percent, as mean ± standard deviation. The gain is over supervised training on the same labels; "
        f"p is from a paired t-test, corrected for the number of comparisons (Holm). {_METHOD[side]}"
    )
    lines = ["| " + " | ".join(map(markdown_text, row)) + " |" for row in cells]
    grid = "\n".join([lines[0], "|---" * len(cells[0]) + "|", *lines[1:]])
    markdown = "\n\n".join([markdown_text(verdict), *map(markdown_text, notes), grid, method]) + "\n"
    lines = [" & ".join(map(_latex, row)) + r" \\" for row in cells]
    latex = [
        *(f"% {line}" for line in (verdict, *notes)),
        rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
        r"\hline",
        lines[0],
        r"\hline",
        *lines[1:],
        r"\hline",
        r"\end{tabular}",
    ]
    write_table(folder / f"{stem}.csv", table.drop(columns="setting"))
    write_text(folder / f"{stem}.md", markdown)
    write_text(folder / f"{stem}.tex", "\n".join(latex) + "\n")
    axes = ["label_fraction", *(key for key in study.sweep if key in table)]
    curves = [_curve(table, along, [name for name in axes if name != along], study.metric) for along in axes]
    write_page(
        folder / f"{stem}.html", "study.html", verdict=verdict, notes=notes, cells=cells, method=method, curves=curves
    )
    return markdown
