"""Going back to a finished run's data."""

from pathlib import Path

from monai_dtsc.apps.training import cohort_for
from monai_dtsc.data import Cohort
from monai_dtsc.errors import InputError, some
from monai_dtsc.model.files import read_record
from monai_dtsc.model.scoring import cautions
from monai_dtsc.model.trained import load_model
from monai_dtsc.storage import read_versioned, write_json
from monai_dtsc.training.finalize import score_test
from monai_dtsc.training.run_folder import changed_cases, locked
from monai_dtsc.training.settings import TrainSettings


def reopen(folder: Path, dataset_dir: str | None = None) -> tuple[Cohort, TrainSettings]:
    """The run's cases, split as they were. `dataset_dir` says where the data has moved to."""
    stored = read_record(folder)["settings"] | {"device": None} | ({"dataset_dir": dataset_dir} if dataset_dir else {})
    settings = TrainSettings.of(stored)
    cohort = cohort_for(settings)
    if changed := changed_cases(folder, cohort.table()):
        raise InputError(f"The data has changed since the run in {folder}: {some(changed)}. Undo that, or train again.")
    return cohort, settings


def add_test_scores(folder: Path) -> None:
    """For a run made with score_test false. One that has its test scores is left alone."""
    with locked(folder):
        metrics = read_versioned(folder / "metrics.json")
        if metrics["test"] is None:
            scores, _ = score_test(load_model(folder), *reopen(folder), folder)
            if scores is None:
                raise InputError(f"The run in {folder} has no labelled test case.")
            write_json(
                folder / "metrics.json",
                metrics | {"test": scores, "warnings": metrics["warnings"] + cautions("Test", scores)},
            )
