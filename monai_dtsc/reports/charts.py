"""Charts as inline SVG."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from sklearn.calibration import calibration_curve
from sklearn.decomposition import PCA
from sklearn.metrics import roc_curve

_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.use_mathtext": False,
    "axes.prop_cycle": cycler(color=[matplotlib.colormaps["tab20"]((2 * k + k // 10) % 20) for k in range(20)]),
}


def chart(draw: Callable[[Axes], Mapping[str, Any]], x: str, y: str) -> str:
    """`draw` returns the legend's entries by name."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((5.6, 3.4))
        axes = figure.add_axes((0.11, 0.14, 0.6, 0.82), xlabel=x, ylabel=y)
        if legend := draw(axes):
            names = [f" {name[:21]}" for name in legend][:16]  # a leading _ would hide an entry
            axes.legend(
                list(legend.values())[:16],
                names,
                loc="upper left",
                bbox_to_anchor=(1, 1),
                frameon=False,
                fontsize=8,
                handlelength=1,
            )
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def lines(series: Mapping[str, tuple[Any, Any]], x: str, y: str, marker: str = "", diagonal: bool = False) -> str:
    def draw(axes: Axes) -> dict[str, Any]:
        if diagonal:
            axes.plot([0, 1], [0, 1], ":", color="grey")
        return {name: axes.plot(*points, marker=marker, markersize=3)[0] for name, points in series.items()}

    return chart(draw, x, y)


def by_step(rows: Sequence[tuple[int, Mapping[str, float]]], y: str, marker: str = "") -> str:
    names = dict.fromkeys(name for _, values in rows for name in values)
    series = {name: np.array([(step, values[name]) for step, values in rows if name in values]).T for name in names}
    return lines({name: (points[0], points[1]) for name, points in series.items()}, "step", y, marker)


def roc(probabilities: np.ndarray, marks: np.ndarray, classes: Sequence[str]) -> str:
    columns = zip(classes, probabilities.T, marks.T, strict=True)
    curves = {name: roc_curve(mark[mark >= 0], p[mark >= 0])[:2] for name, p, mark in columns if {0, 1} <= set(mark)}
    return lines(curves, "1 - specificity", "sensitivity", diagonal=True)


def reliability(probabilities: np.ndarray, marks: np.ndarray, exclusive: bool) -> str:
    counted = probabilities == probabilities.max(axis=1, keepdims=True) if exclusive else marks >= 0
    bins = int(np.clip(counted.sum() // 20, 2, 10))
    right, stated = calibration_curve(
        marks[counted], probabilities[counted], pos_label=1, n_bins=bins, strategy="quantile"
    )
    return lines({"the model": (stated, right)}, "stated probability", "share that was right", "o", diagonal=True)


def review(curve: Sequence[Sequence[float]], flagged: float, errors_left: int) -> str:
    """`curve` holds shares reviewed and the errors that they leave."""

    def draw(axes: Axes) -> dict[str, Any]:
        return {
            "most doubtful first": axes.plot(*np.array(curve).T)[0],
            "at random": axes.plot([0, 1], [curve[0][1], 0], ":", color="grey")[0],
            "the uncertain flag": axes.plot(flagged, errors_left, "o")[0],
        }

    return chart(draw, "share of the cases reviewed", "wrong predictions left")


def similarity(cosines: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> str:
    """`rows` and `columns` are sorted labels."""

    def draw(axes: Axes) -> dict[str, Any]:
        axes.pcolormesh(cosines, cmap="Blues")
        axes.invert_yaxis()
        for labels, axis, rule in ((columns, axes.xaxis, axes.axvline), (rows, axes.yaxis, axes.axhline)):
            names, starts, counts = np.unique(labels, return_index=True, return_counts=True)
            axis.set_ticks(
                starts + counts / 2, [name[:8] for name in names], fontsize=7, rotation=0 if axis is axes.xaxis else 60
            )
            for start in starts[1:]:
                rule(start, color="black", linewidth=0.5)
        return {}

    return chart(draw, "reference cases", "")


def scatter(features: np.ndarray, labels: np.ndarray) -> str:
    def draw(axes: Axes) -> dict[str, Any]:
        points = PCA(2, random_state=0).fit_transform(features)
        axes.set(xticks=[], yticks=[])
        styles = {label: {} if label else {"color": "lightgrey"} for label in sorted(set(labels))}
        return {
            label or "(unlabelled)": axes.plot(*points[labels == label].T, ".", markersize=4, **style)[0]  # type: ignore[arg-type]
            for label, style in styles.items()
        }

    return chart(draw, "first principal component", "second principal component")
