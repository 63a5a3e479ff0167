"""After the last step: calibrate, score the test split once, and write the run's files."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from monai_dtsc.data import Cohort, with_transform
from monai_dtsc.data.sampling import round_robin
from monai_dtsc.data.tables import write_table
from monai_dtsc.errors import InputError
from monai_dtsc.handlers.safeguard import LABELS_ALONE
from monai_dtsc.io.cases import uids_of
from monai_dtsc.metrics.novelty import Novelty
from monai_dtsc.model.building import Trust
from monai_dtsc.model.calibration import MIN_PATIENTS
from monai_dtsc.model.decisions import positive_classes
from monai_dtsc.model.description import READING, Description
from monai_dtsc.model.files import ENSEMBLE
from monai_dtsc.model.forward import forward
from monai_dtsc.model.migrations import read_metrics
from monai_dtsc.model.references import References
from monai_dtsc.model.scoring import Scored, cautions, headline, score_cases
from monai_dtsc.model.trained import Model, load_model
from monai_dtsc.model.wording import labels_read
from monai_dtsc.networks import Ensemble, Output
from monai_dtsc.networks.tap import feature_reader
from monai_dtsc.storage import FORMAT, atomic, write_json
from monai_dtsc.training.calibrate import calibrate, calibration_cases
from monai_dtsc.training.cross_fit import Folds, allow_for_the_final_model
from monai_dtsc.training.pipeline import Predictor
from monai_dtsc.training.process import peak_megabytes
from monai_dtsc.training.reading import cohort_of_run
from monai_dtsc.training.run_folder import locked

log = logging.getLogger(__name__)
REFERENCE_CASES = 1500
NOVELTY_PATIENTS = 50  # a validation set with fewer cannot show what 98% of cases stay under


def _reference_sample(cohort: Cohort) -> pd.DataFrame:
    """Training cases: the labelled ones first, with the classes taking turns, then unlabelled ones."""
    cases = cohort.side("train").sample(frac=1, random_state=0)
    cases = cases.iloc[round_robin(cases["label"].to_numpy())]
    return cases.iloc[np.argsort((cases["label"] == "").to_numpy(), kind="stable")[:REFERENCE_CASES]]


def _assemble(pipeline: Predictor, folds: Folds) -> tuple[nn.Module, Description]:
    """The model's network and its description. The key `ensemble` adds the fold networks to the final one."""
    cohort, settings = pipeline.stage.cohort, pipeline.stage.settings
    network, entry, layer = pipeline.network.eval(), pipeline.network_entry, pipeline.feature_layer
    if settings.ensemble:
        layer = f"members.{len(folds)}.{feature_reader(network, layer)[0]}"
        network, entry = (
            Ensemble([*folds.networks(network), network]),
            {"_target_": ENSEMBLE, "members": [entry] * (len(folds) + 1)},
        )
    return network, Description(
        task=cohort.task.name,
        classes=cohort.classes,
        positive=positive_classes(settings, cohort.task, cohort.classes),
        network=entry,
        feature_layer=layer,
        preprocess=asdict(cohort.preprocess),
        transforms=pipeline.transform_entries,
        reading=settings.model_dump(include=READING),
        demonstration=settings.is_demo,
        leaky=cohort.leaky,
    )


def _write_predictions(path: Path, model: Model, scored: Scored, **columns: Any) -> None:
    unlike = False if scored.features is None else model.is_unlike(scored.features)
    table = model.decider.flagged_table(scored.cases, scored.probabilities, unlike).join(uids_of(scored.cases))
    write_table(path, model.marked(table).assign(**columns).sort_index())


def _scored(model: Model, cases: pd.DataFrame, output: Output) -> Scored:
    return Scored(cases, model.probabilities(output.logits), output.features)


def _make_model(pipeline: Predictor, folds: Folds) -> tuple[Model, dict[str, Scored]]:
    """The calibrated model, and its results for "train", which is a sample, and "val" if any cases were held out."""
    cohort, (network, about) = pipeline.stage.cohort, _assemble(pipeline, folds)
    cases, logits, features = cohort.side("val", True), torch.zeros(0, len(cohort.classes)), None
    if folds:
        cases, logits = folds.out_of_fold()
    elif len(cases):
        logits, features = pipeline.predict(network, cases, about.feature_layer)
    calibration, probabilities = calibrate(pipeline, network, about.feature_layer, folds, cases, logits)

    sample = _reference_sample(cohort)
    output = pipeline.predict(network, sample, about.feature_layer, exact=False)
    usual = features if cases["group"].nunique() >= NOVELTY_PATIENTS else None
    novelty = Novelty.fit(output.features, sample["group"].to_numpy(), usual)
    model = Model(about, network, calibration, novelty, pipeline.stage.folder, pipeline.transform)
    sides = {"train": _scored(model, sample, Output(calibration.apply(output.logits), output.features))}
    if len(cases):
        sides["val"] = Scored(cases, probabilities, features)
    return model, sides


def _warnings(model: Model, cohort: Cohort, metrics: dict[str, Any]) -> list[str]:
    notes = cohort.warnings()
    if not model.calibration.fitted:
        notes.append(
            f"Probabilities are not calibrated: that takes {MIN_PATIENTS} held-out labelled patients, and there are "
            f"{calibration_cases(cohort)['group'].nunique()}. A prediction is uncertain unless all else is ruled out."
        )
    if metrics["labels_alone"]:
        notes.append(f"On validation data {metrics['method']} did not beat the labels alone, so their model was kept.")
    notes += model.decider.cautions()
    return notes + [note for title, scores in _titled(metrics).items() for note in cautions(title, scores)]


def _titled(metrics: dict[str, Any]) -> dict[str, Any]:
    titles = {"val": "Cross-validated" if metrics["cross_validated"] else "Validation", "test": "Test"}
    return {title: metrics[side] for side, title in titles.items() if metrics[side]}


def finalize(pipeline: Predictor, folds: Folds, record: dict[str, Any], facts: dict[str, Any]) -> None:
    """`facts` are those of the final stage."""
    from monai_dtsc.reports.training_report import write_report  # matplotlib is slow to import

    cohort, settings, folder = pipeline.stage.cohort, pipeline.stage.settings, pipeline.stage.folder
    model, sides = _make_model(pipeline, folds)
    model.save(folder)
    assert sides["train"].features is not None
    references = References.of(cohort, sides["train"].cases, sides["train"].features)
    references.save(folder)
    read = cohort.cases[cohort.cases["split"].isin(["train", "val"])]
    pool = (read["split"] == "train") & pipeline.reads_unlabeled
    with atomic(folder / "seen.pt") as file:
        torch.save(vars(cohort.seen.plus(read[(read["label"] != "") | pool])), file)

    if folds:
        for name in ("out_of_fold.csv", "predictions.csv") if cohort.side("test").empty else ("out_of_fold.csv",):
            _write_predictions(folder / name, model, sides["val"], fold=sides["val"].cases["cross_fold"])
    if settings.score_test and len(cases := cohort.side("test")):
        sides["test"] = _scored(model, cases, pipeline.predict(model.network, cases, model.description.feature_layer))
        _write_predictions(folder / "predictions.csv", model, sides["test"])
    scores = {
        side: score_cases(sides[side].probabilities, sides[side].cases, model.decider, settings)
        if side in sides
        else None
        for side in ("val", "test")
    }
    if folds and scores["val"]:
        allow_for_the_final_model(scores["val"])
        scores["val"]["cross_validated"] = True
    stages = pd.DataFrame([*folds.facts(), facts])
    seconds = stages["counted_seconds"].sum()
    metrics = {
        "format": FORMAT,
        **scores,
        "cross_validated": bool(folds),
        "folds": {
            "count": len(folds),
            "steps": int(stages["steps"][0]),
            "labels_alone": pipeline.takes_committee,
        }
        if folds
        else None,
        "rows_per_second": float(stages["rows"].sum() / seconds) if seconds else None,
        "training_seconds": float(stages["seconds"].sum()),
        "steps": facts["steps"],
        "chosen": facts["chosen"],
        "method": settings.method,
        "labels_alone": facts["chosen"]["network"].startswith(LABELS_ALONE),
        "classes": cohort.classes,
        "counts": cohort.counts(),
        "peak_memory_mb": peak_megabytes(model.device),
        "calibrated": model.calibration.fitted,
        "prevalence": dict(zip(cohort.classes, model.calibration.prevalence or (), strict=True)),
        "coverage": settings.coverage,
        "labels_needed": model.decider.labels_needed(),
        "demonstration": settings.is_demo,
        "leaky": cohort.leaky,
        "leaks_checked": cohort.seen.complete,
        "patients_verified": cohort.verified,
    }
    metrics["warnings"] = _warnings(model, cohort, metrics)
    # As in predictions.csv, the results out of fold stand in for a test split that does not exist.
    stands_in = folds and settings.score_test and cohort.side("test").empty
    write_json(folder / "metrics.json", metrics | {"test": metrics["val"]} if stands_in else metrics)
    write_report(folder, model, cohort, sides, references, metrics, record)

    kept = f"Kept the {facts['chosen']['network']} of step {facts['chosen']['step']}. " if facts["steps"] else ""
    log.info(kept + labels_read(metrics))
    if metrics["rows_per_second"]:
        log.info(f"Training ran at {metrics['rows_per_second']:.0f} rows a second.")
    for title, each in _titled(metrics).items():
        log.info(headline(title, each))
    for note in metrics["warnings"]:
        log.warning(f"Warning: {note}")


def add_test_scores(folder: Path, trust_code: Trust) -> None:
    """For a finished run that was made with score_test false. One that has its test scores is left alone."""
    with locked(folder):
        metrics = read_metrics(folder)
        if metrics["test"] is not None:
            return
        model, (cohort, settings) = load_model(folder, trust_code=trust_code), cohort_of_run(folder)
        if cohort.side("test", True).empty:
            raise InputError(f"The run in {folder} has no labelled test case.")
        cases = cohort.side("test")
        dataset = with_transform(cohort.dataset(cases), model.transform)
        tested = _scored(model, cases, forward(model.network, dataset, model.description.feature_layer))
        _write_predictions(folder / "predictions.csv", model, tested)
        scores = score_cases(tested.probabilities, cases, model.decider, settings)
        assert scores is not None
        write_json(
            folder / "metrics.json",
            metrics | {"test": scores, "warnings": metrics["warnings"] + cautions("Test", scores)},
        )
