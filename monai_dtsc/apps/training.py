"""Training as a function."""

from pathlib import Path
from typing import Any, NoReturn

from monai_dtsc.apps.bundle import running_config
from monai_dtsc.apps.scaffold import bundle_folder, read_bundle
from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.errors import own_errors
from monai_dtsc.model.building import targets_in
from monai_dtsc.model.migrations import refuse_old_bundle
from monai_dtsc.model.trained import Model, load_model
from monai_dtsc.ranks import on_first
from monai_dtsc.training.settings import TrainSettings


def open_bundle(bundle: str | Path | None, keys: dict[str, Any]) -> BundleConfig:
    """A bundle's train.json, with `keys` on top."""
    name = None if bundle is None else str(bundle)
    return BundleConfig.of(read_bundle(name), bundle_folder(name), keys)


def settings_of(config: BundleConfig) -> TrainSettings:
    with own_errors():
        return config.settings(TrainSettings, "train.json")


def train(bundle: str | Path | None = None, **keys: Any) -> Model:
    """Train a model, or go on with an unfinished run, exactly as the bundle command does.

    Args:
        bundle: the name of one of our bundles, a bundle's folder, or its train.json. Without one, the views are mild
            ones that suit any modality.
        keys: any keys and entries of train.json. Give a nested one as `**{"optimizer#lr": 0.001}`.

    Example:
        model = monai_dtsc.train("pneumonia", dataset_dir="xrays", output_dir="runs/first")
        table = model.predict("new_xrays")
    """
    config = open_bundle(bundle, keys)
    with own_errors():
        for id in ("initialize", "training", "finalize"):
            if id in config.parser:
                config.get(id)
        job = config.get("job")
    on_first(lambda: None)  # the other ranks wait until the first has written the model
    own_code = set(targets_in(config.parser.get()))  # the caller has just run it
    return load_model(job.folder, str(job.device), job.settings.trust_code or own_code)


def TrainingJob() -> NoReturn:
    """What the train.json of format 1 calls."""
    refuse_old_bundle(running_config().root)
