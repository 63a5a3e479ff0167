"""`monai-dtsc label_spreading`: labels spread over a graph of fixed features (Zhou et al., NeurIPS 2003)."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.semi_supervised import LabelSpreading

from monai_dtsc.apps.training import open_bundle, settings_of
from monai_dtsc.data.tables import write_table
from monai_dtsc.model.calibration import Calibration
from monai_dtsc.model.decisions import Decider
from monai_dtsc.model.scoring import check_scoring, headline, score_cases
from monai_dtsc.storage import FORMAT, write_json
from monai_dtsc.training.probe.components import directions
from monai_dtsc.training.probe.encoder import features_without_run
from monai_dtsc.training.reading import cohort_for
from monai_dtsc.training.run_folder import locked, refuse_inside, refuse_taken

log = logging.getLogger(__name__)
ALPHA = 0.8  # the neighbours' share of a node's label


def spread(features: np.ndarray, labels: np.ndarray, queries: np.ndarray, options: int, neighbors: int) -> np.ndarray:
    """Probabilities, (queries, options). A label of -1 is unknown. A query that no label reaches gets even odds."""
    said = np.zeros((len(queries), options))
    if (labels >= 0).any():
        graph = LabelSpreading("knn", n_neighbors=min(neighbors, len(features)), alpha=ALPHA, max_iter=100)
        graph.fit(features, labels)
        with np.errstate(invalid="ignore"):
            said[:, graph.classes_] = np.nan_to_num(graph.predict_proba(queries))
    return np.where(said.any(axis=1, keepdims=True), said, 1 / options)


def label_spreading(data: str, bundle: str | None, folder: Path, neighbors: int, keys: dict[str, Any]) -> None:
    """The graph holds the training cases alone. Every case is then labelled by its neighbours in it."""
    config = open_bundle(bundle, {"cross_fit": False, **keys, "dataset_dir": data})
    settings = settings_of(config)
    refuse_inside(folder, data)
    refuse_taken(folder)
    cohort = cohort_for(settings)
    check_scoring(cohort.cases, settings)
    log.info(cohort.summary())
    classes = cohort.classes
    decider = Decider(cohort.task, classes, Calibration.none(cohort.task, len(classes))).with_keys(settings)
    cases = cohort.cases[
        cohort.cases["split"].isin(["train", "val", "test"] if settings.score_test else ["train", "val"])
    ]
    train = (cases["split"] == "train").to_numpy(copy=True)
    features = directions(features_without_run(config, settings, cohort), cases, settings.seed)
    marks = cohort.marks(cases[train])
    if not cohort.task.exclusive:
        said = np.stack([spread(features[train], column, features, 2, neighbors)[:, 1] for column in marks.T], axis=1)
    else:
        labels = np.where(marks.max(axis=1) > 0, marks.argmax(axis=1), -1)
        said = spread(features[train], labels, features, len(classes), neighbors)
    scores = {
        side: score_cases(said[cases["split"] == side], cases[cases["split"] == side], decider, settings)
        for side in ("val", "test")
    }
    table = decider.table(cases, said).assign(split=cases["split"])
    table = table[~train | (cases["label"] == "")]
    about = {"method": "label_spreading", "classes": classes, "counts": cohort.counts(), "leaky": cohort.leaky}
    with locked(folder):
        write_table(folder / "split.csv", cohort.table())
        write_table(folder / "predictions.csv", table.assign(leaky=True) if cohort.leaky else table)
        write_json(folder / "metrics.json", {"format": FORMAT, **scores, **about, "warnings": cohort.warnings()})
    for side, title in (("val", "Validation"), ("test", "Test")):
        if (each := scores[side]) is not None:
            log.info(headline(title, each))
    log.info(f"Labels: {folder / 'predictions.csv'}")
