"""Which unlabelled cases are most worth labelling next."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.apps.choosing import choose, choose_typical
from monai_dtsc.apps.picture_sheet import picture_sheet
from monai_dtsc.apps.training import open_bundle, settings_of
from monai_dtsc.arguments import Count, checked
from monai_dtsc.console import logging_to_console
from monai_dtsc.data import Cohort, with_transform
from monai_dtsc.data.catalog import FOLDERS
from monai_dtsc.data.features import CachedFeatures
from monai_dtsc.data.tables import write_table
from monai_dtsc.errors import InputError, option, some
from monai_dtsc.methods.probe import ProbeRecipe
from monai_dtsc.model.forward import forward
from monai_dtsc.model.trained import Model, load_model
from monai_dtsc.networks import LinearProbe
from monai_dtsc.storage import atomic
from monai_dtsc.tasks import Task
from monai_dtsc.training.probe import fit_probe
from monai_dtsc.training.probe.components import by_blocks, directions
from monai_dtsc.training.probe.encoder import features_without_run
from monai_dtsc.training.reading import cohort_for, cohort_of_run
from monai_dtsc.training.settings import TrainSettings

log = logging.getLogger(__name__)
LABELS_FOR_DOUBT = 15  # for each class. A probe with fewer is in doubt about too much, and typical cases teach it more.


def _doubt(logits: Tensor, task: Task) -> np.ndarray:
    """1 less the gap between the two likeliest options, averaged over any findings."""
    likeliest = task.choices(logits).exp().topk(2, dim=2).values
    return (1 - (likeliest[..., 0] - likeliest[..., 1])).mean(dim=1).numpy()


def _candidates(cohort: Cohort) -> pd.DataFrame:
    """The unlabelled training cases, without exact copies of each other or of a labelled case."""
    labeled, cases = cohort.side("train", True), cohort.side("train", False)
    cases = cases[~cases["content"].duplicated() & ~cases["content"].isin(labeled["content"])]
    if cases.empty:
        remedy = "Add some that have none."
        if cohort.origin == FOLDERS and cohort.classes:
            unlabeled = option("classes", dict.fromkeys(cohort.classes, "unlabeled"))
            remedy += f" If the folders are not classes, give {unlabeled}."
        raise InputError(f"No training case is left without a label from {cohort.origin}. {remedy}")
    return cases


def _by_network(model: Model, cohort: Cohort, cases: pd.DataFrame, count: int) -> pd.DataFrame:
    """The cases that a trained network doubts most."""
    dataset = with_transform(cohort.dataset(cases), model.transform)
    output = forward(model.network, dataset, model.description.feature_layer)
    doubt = _doubt(output.logits, model.task)
    chosen = choose(doubt, F.normalize(output.features).numpy(), cases["group"].to_numpy(), count)
    return cases.assign(doubt=doubt).iloc[chosen]


def _by_features(features: CachedFeatures, cases: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
    """Typical cases while labels are few, and after that those which a probe doubts most."""
    cohort, task = features.cohort, features.cohort.task
    labeled, doubt = cohort.side("train", True), np.full(len(cases), np.nan)
    both = pd.concat([cases, labeled])
    rows, patients = directions(features, both, seed), both["group"].to_numpy()
    classes = len(task.classes_in(labeled["label"]))
    if classes >= task.min_classes:
        doubt = _doubt(by_blocks(fit_probe(cohort, features, ProbeRecipe(), seed=seed), features, cases), task)
    if classes >= task.min_classes and len(labeled) >= LABELS_FOR_DOUBT * max(2, classes):
        log.info(f"Choosing the cases that a probe on {len(labeled)} labels doubts most.")
        chosen = choose(doubt, rows[: len(cases)], patients[: len(cases)], count, seed)
    else:
        log.info(f"There are {len(labeled)} labels so far, so typical cases are chosen from clusters that have none.")
        chosen = choose_typical(rows, np.arange(len(both)) >= len(cases), patients, count, seed)
    return cases.assign(doubt=doubt).iloc[chosen]


def _check_places(out: Path, data: str | None) -> None:
    if data and Path(data).is_dir() and out.resolve().is_relative_to(Path(data).resolve()):
        raise InputError(f"{out} would lie inside {data}, which is never written to. Choose another place with --out.")
    if out.exists():
        raise InputError(f"{out} exists, and may hold your labels. Choose another file with --out.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist. Make it, or choose another place with --out.")


def _write(chosen: pd.DataFrame, cohort: Cohort, settings: TrainSettings, out: Path) -> pd.DataFrame:
    # Without the model's guess, which would sway the reader.
    table = chosen[["image", "label", "patient", "doubt"]].round(3).reset_index(drop=True)
    sheet = out.with_name(f"{out.stem}_sheet.png")
    with atomic(sheet) as file:
        picture_sheet(cohort, chosen).save(file, "PNG")
    write_table(out, table)
    tables = option("more_labels", ",".join([*settings.more_labels, str(out)]))
    log.info(
        f"Wrote {len(table)} cases to {out}, and their pictures to {sheet}. "
        f"Fill in the column label, and train with the same keys and {tables}."
    )
    return table


@logging_to_console()
def suggest(
    run: str | Path,
    count: int = 50,
    out: str | Path | None = None,
    dataset_dir: str | Path | None = None,
    trust_code: bool = False,
    bundle: str | Path | None = None,
    **keys: Any,
) -> pd.DataFrame:
    """Write a table of the unlabelled cases that are most worth labelling next, and return its rows.

    A sheet of their pictures is written beside it.

    Args:
        run: a finished run's folder, or the data itself, as the key `dataset_dir`. The data needs no labels.
        count: how many cases.
        out: a new file. The default is suggestions.csv in the run's folder, or else in the working folder.
        dataset_dir: where a run's data is, if it has moved.
        trust_code: as in `load_model`.
        bundle: with data, whose keys to use: a name or a folder.
        keys: with data, any keys of train.json, such as `more_labels` for the tables that are filled in already.

    Example:
        table = monai_dtsc.suggest("xrays", count=30, out="first.csv")
    """
    place, count = Path(run).expanduser(), checked("count", Count, count)
    if not place.exists():
        raise InputError(f"{place} does not exist. Give the folder that holds your images, or that of a finished run.")
    if not (place / "run.json").is_file():
        if dataset_dir is not None:
            raise InputError(f"{place} is not a run's folder, so it is taken as the data. Leave out dataset_dir.")
        config = open_bundle(bundle, {**keys, "dataset_dir": place})
        settings, out = settings_of(config), Path(out or "suggestions.csv")
        _check_places(out, settings.dataset_dir)
        cohort = cohort_for(settings, needs_labels=False)
        cases = _candidates(cohort)
        chosen = _by_features(features_without_run(config, settings, cohort), cases, count, settings.seed)
        return _write(chosen, cohort, settings, out)

    if given := [*keys, *(["bundle"] if bundle else [])]:
        raise InputError(f"A run has its own keys. Leave out {some(given)}, or give the data's folder in its place.")
    cohort, settings = cohort_of_run(place, None if dataset_dir is None else str(dataset_dir))
    out = Path(out or place / "suggestions.csv")
    _check_places(out, settings.dataset_dir)
    cases, model = _candidates(cohort), load_model(place, trust_code=trust_code)
    if isinstance(model.network, LinearProbe):
        features = CachedFeatures(cohort, model.network.encoder, model.transform)
        return _write(_by_features(features, cases, count, settings.seed), cohort, settings, out)
    return _write(_by_network(model, cohort, cases, count), cohort, settings, out)
