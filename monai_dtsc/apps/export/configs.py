"""An exported bundle's train.json and inference.json."""

from typing import Any

from monai_dtsc.bundle_config import references_in
from monai_dtsc.model.building import targets_in
from monai_dtsc.model.files import CALIBRATED
from monai_dtsc.model.trained import Model
from monai_dtsc.templates import config_template

_SCHEDULE = (
    "labeled_batch",
    "unlabeled_batch",
    "learning_rate",
    "weight_decay",
    "cosine",
    "balance",
    "freeze",
    "validations",
    "method_defaults",
)


def _portable(entry: Any, train: dict[str, Any]) -> bool:
    """Whether an entry of the run's config refers only to entries that the exported one has."""
    return all(id.partition("::")[0] in train for id in references_in(entry))


def train_config(model: Model, record: dict[str, Any]) -> dict[str, Any]:
    """Built from the template and not from the run's own config, which may hold paths and names."""
    about, parts, calibration = model.description, record["parts"], model.calibration
    settings = record["settings"] | record["optimizer"]
    train = config_template("train.json")
    rates = {key: train["optimizer"][key] for key in ("lr", "weight_decay")}
    train |= {id: parts[id] for id in ("method_args", "perturb", "loss", "optimizer") if _portable(parts[id], train)}
    if isinstance(train["optimizer"], dict):  # the preset holds the rates that were used
        train["optimizer"] = train["optimizer"] | {key: rates[key] for key in rates if key in train["optimizer"]}
    train["preprocessing"]["transforms"] += about.transforms
    network = {
        "_target_": CALIBRATED,
        "network": about.network,
        "temperature": calibration.temperature,
        "offsets": calibration.offsets,
    }
    preset = {key: settings[key] for key in _SCHEDULE if key in settings}
    preset |= {"max_steps": record["steps"], "image_size": list(model.preprocess.size)}
    train |= {
        "method": settings["method"],
        "preset": "finetune",
        "presets": {"finetune": preset},
        "weights": "@bundle_root",
        "network_def": network,
        "window": model.preprocess.window or "none",
        "channel": model.preprocess.channel,
        "keep_slices": model.preprocess.keep_slices,
        "decoder": model.preprocess.decoder,
        "channels": model.preprocess.channels,
        "demo": "brain" if len(model.preprocess.size) == 3 else "chest",
    }
    return train


def inference_config(model: Model, trust_code: bool) -> dict[str, Any]:
    """Its preprocessing is spelled out, since MONAI Deploy builds that without knowing where the bundle lies."""
    about, inference = model.description, config_template("exported_inference.json")
    inference["preprocess"] |= about.preprocess
    inference["task"]["_target_"] = f"scripts.{type(model.task).__name__}"
    inference["preprocessing"]["transforms"] += about.transforms
    if trust_code:
        inference["job"]["trusted"] = sorted(set(targets_in(about.network)))
    return inference
