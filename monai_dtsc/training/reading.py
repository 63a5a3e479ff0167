"""From a run's keys to its cohort, whether the run is about to begin or has finished."""

from pathlib import Path

from monai_dtsc.data import Cohort, load_cohort
from monai_dtsc.data.demo import demo_folder
from monai_dtsc.data.splits.seen import Seen
from monai_dtsc.data.splits.split import TEST_SIZE
from monai_dtsc.errors import InputError, some
from monai_dtsc.model.files import read_record
from monai_dtsc.model.trained import seen_by
from monai_dtsc.training.presets import with_preset
from monai_dtsc.training.run_folder import changed_cases, inherited_keys
from monai_dtsc.training.settings import TrainSettings


def cohort_for(settings: TrainSettings, needs_labels: bool = True) -> Cohort:
    if settings.weights and not Path(settings.weights).exists():
        raise InputError(
            f"weights: {settings.weights} does not exist. Give a file of weights, or a trained model's folder."
        )
    data = with_preset(settings, 2)
    if data.cross_fit is None and (data.patience or data.plateau or data.safeguard):  # these need a validation split
        data.cross_fit = False
    if settings.is_demo:
        if settings.demo is None:
            raise InputError("This bundle has no demonstration data. Give --dataset_dir FOLDER.")
        data.dataset_dir = demo_folder(settings.demo, settings.cache_dir)
        data.test_size = TEST_SIZE if data.test_size is None else data.test_size
    seen = seen_by(settings.weights) if settings.weights else Seen()
    return load_cohort(data, lambda dims: with_preset(settings, dims).image_size, seen, needs_labels)


def cohort_of_run(folder: Path, dataset_dir: str | None = None) -> tuple[Cohort, TrainSettings]:
    """A finished run's cases, split as they were. `dataset_dir` says where the data has moved to."""
    stored = read_record(folder)["settings"] | inherited_keys(folder) | {"device": None, "preset": "screen"}
    if stored["weights"] and not Path(stored["weights"]).exists():
        stored["weights"] = None  # if the split depended on them, that shows below
    settings = TrainSettings.of(stored | ({"dataset_dir": dataset_dir} if dataset_dir else {}))
    cohort = cohort_for(settings)
    if changed := changed_cases(folder, cohort.table()):
        raise InputError(f"The data has changed since the run in {folder}: {some(changed)}. Undo that, or train again.")
    return cohort, settings
