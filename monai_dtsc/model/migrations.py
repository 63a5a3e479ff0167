"""Opening what earlier releases stored. Every reader of a stored file comes through here.

Format 1 was written by 0.1.0 to 0.3.0. Only `upgrade_folder` changes a file; everything else is upgraded as it is read.
"""

import json
import re
import shlex
from pathlib import Path
from typing import Any, NoReturn

from monai_dtsc.errors import InputError
from monai_dtsc.storage import FORMAT, check_format, read_versioned, write_text
from monai_dtsc.templates import config_template, config_text, package_presets

_OLD_JOBS = {
    "train.json": {"_target_": "monai_dtsc.apps.training.TrainingJob"},
    "inference.json": {"_target_": "monai_dtsc.apps.inference.InferenceJob"},
}
# Entries of format 1 that are written differently now. Where a config still has one, it gets today's.
_OLD_ENTRIES: dict[str, dict[str, Any]] = {
    "train.json": {
        "job": _OLD_JOBS["train.json"],
        "loss": "$@job.task",
        "train#dataset": "$@job.labeled",
        "train#unlabeled_loader#dataset": "$@job.unlabeled",
        "train#unlabeled_loader#batch_size": "$@job.settings.unlabeled_batch",
        "train#inferer": {"_target_": "monai_dtsc.networks.AutocastInferer", "enabled": "$@job.bf16"},
        "method_handler#name": "$@job.settings.method",
        "training": ["$@job.fit(@train#trainer, @method_handler, @train#handlers)"],
    },
    "inference.json": {
        "job": _OLD_JOBS["inference.json"],
        "dataset": "$@job.dataset",
        "evaluator#network": "$@job.model.adopt(@network_def)",
        "evaluator#val_data_loader": "$@dataset.loader()",
        "inference": ["$@job.write(@evaluator)"],
    },
}
_RENAMED = {
    r"@job\.settings\.seed\b": "@stage.seed",
    r"@job\.backbone_weights\b": "@settings.backbone_weights",
    r"@job\.(settings|model)\b": r"@\1",
    r"@job\.task\.multi_label\b": "(not @task.exclusive)",
    r"@job\.(place|labeled|unlabeled|method_args)\b": r"@stage.\1",
    r"@job\.(workers|bf16|device|max_epochs|epoch_length)\b": r"@stage.\1",
}
# What a key came to in format 1 where a preset left it out.
_OLD_DEFAULTS = {
    **{"backbone": "resnet18", "volumes": "slices", "image_size": 96, "max_steps": None, "max_epochs": None},
    **{"labeled_batch": 16, "unlabeled_batch": 48, "balance": True, "start_at_prevalence": False, "freeze": 0},
    **{"learning_rate": 1e-3, "weight_decay": 0.01, "cosine": True, "validations": None, "cross_fit": False},
}
_OLD_PROTOCOL = {"cross_fit": False, "halve_val": False, "decoder": 1, "limit_rate": False}


def _rewritten(entry: Any, template: Any, id: str, old: dict[str, Any]) -> Any:
    if id in old and json.dumps(entry).replace("::", "#") == json.dumps(old[id]):
        return template
    if isinstance(entry, dict):
        template = template if isinstance(template, dict) else {}
        return {
            key: _rewritten(value, template.get(key), f"{id}#{key}".lstrip("#"), old) for key, value in entry.items()
        }
    if isinstance(entry, list):
        return [_rewritten(value, None, f"{id}#{place}", old) for place, value in enumerate(entry)]
    for pattern, new in _RENAMED.items() if isinstance(entry, str) else ():
        entry = re.sub(pattern, new, entry)
    return entry


def _preset_differences(old: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Format 1 spelled out every preset in each bundle. This keeps what differs from the package's."""
    differences = {}
    if "quick" in old and "screen" not in old:
        old = old | {"screen": old["quick"]}
    for name, preset in old.items():
        own = {key: value for key, value in preset.items() if key not in ("otherwise", "3d")}
        if (ours := package_presets().get(name)) is None:
            differences[name] = {key: value for key, value in preset.items() if key != "otherwise"}
            continue
        if (own.get("backbone"), own.get("freeze")) == ("convnext_tiny.fb_in22k", 0.345):
            own["freeze"] = "2 stages"  # the same tensors
        was, now = _OLD_DEFAULTS | own, _OLD_DEFAULTS | ours
        flat = {key: value for key, value in was.items() if value != now.get(key)}
        was, now = was | preset.get("3d", {}), now | flat | ours.get("3d", {})
        volumes = {key: value for key, value in was.items() if value != now.get(key)}
        if flat or volumes:
            differences[name] = flat | ({"3d": volumes} if volumes else {})
    return differences


def upgrade_config(entries: dict[str, Any]) -> dict[str, Any]:
    """The entries of a train.json or inference.json, in today's form and with the user's own changes."""
    name = next((name for name, job in _OLD_JOBS.items() if entries.get("job") == job), None)
    if name is None:
        return entries
    template = config_template(name)
    new = _rewritten(entries, template, "", _OLD_ENTRIES[name])
    if name == "train.json":
        new["train"] = template["train"] | new["train"]
        if (
            isinstance(new["method_handler"], dict)
            and new["method_handler"].get("multi_label") == "$(not @task.exclusive)"
        ):
            del new["method_handler"]["multi_label"]
            new["method_handler"]["task"] = "@task"
        if isinstance(new["network_def"], dict) and new["network_def"].get("backbone") == "$@settings.backbone":
            new["network_def"]["architecture"] = template["network_def"]["architecture"]
        new["presets"] = _preset_differences(new.get("presets", {}))
    elif isinstance(new["evaluator"], dict):
        new["evaluator"] = template["evaluator"] | {
            key: value for key, value in new["evaluator"].items() if key != "decollate"
        }
    return template | new


def upgrade_folder(folder: str | Path) -> list[Path]:
    """Rewrite the configs of a bundle that an earlier release wrote, and return their paths.

    Each old config is kept beside the new one, with the ending .format1. Runs and studies need no upgrade.
    """
    folder, upgraded = Path(folder), []
    configs = [path for place in (folder, folder / "configs") for path in sorted(place.glob("*.json"))]
    if not configs:
        raise InputError(f"{folder} holds no config. Give a bundle's folder, as written by init or export.")
    for path in configs:
        try:
            text = path.read_text(encoding="utf-8-sig")
            entries = json.loads(text)
        except ValueError as error:
            raise InputError(f"{path} is not JSON ({error}). Correct it, or move it away.") from error
        if isinstance(entries, dict) and (new := upgrade_config(entries)) is not entries:
            write_text(path.with_name(f"{path.name}.format1"), text)
            write_text(path, config_text(new))
            upgraded.append(path)
    return upgraded


def refuse_old_bundle(folder: Path) -> NoReturn:
    raise InputError(
        f"This bundle was written by an earlier release. Bring it up to date with: "
        f"monai-dtsc upgrade {shlex.quote(str(folder))}"
    )


def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The content of model.json and of calibration.json."""
    model = read_versioned(folder / "model.json")
    if model.pop("format") == FORMAT:
        calibration = read_versioned(folder / "calibration.json")
        return model, {key: value for key, value in calibration.items() if key != "format"}
    try:
        count, thresholds = len(model["classes"]), model.pop("thresholds")
        calibration = {
            "fitted": model.pop("temperature") is not None,
            "temperature": [1.0] * count,  # it was written into the weights
            "offsets": [0.0] * count,
            "prevalence": None,
            "coverage": model.pop("coverage"),
            "levels": [model.pop("conformal_level") or 0.0] * count,
            "rule": {"weights": [1.0] * count, "thresholds": thresholds or [None] * count},
            "doubt_limit": None,
        }
        model |= {key: model[key] | {"decoder": 1} for key in ("preprocess", "reading")}
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / 'model.json'} is damaged: see {error}. Restore it from a copy.") from error
    return model | {"task": "classification" if thresholds is None else "multi_label"}, calibration


def read_run(folder: Path) -> dict[str, Any]:
    """run.json. Its `inherited` keys are what the run must go on with, though today's defaults differ."""
    record = read_versioned(folder / "run.json")
    if record["format"] == FORMAT:
        return record
    settings, parts = record["settings"], upgrade_config(record["parts"])
    skipped = ("bundle_root", "config", "tracking_uri", "save_execute_config", *settings)
    parts = {id: parts[id] for id in parts if id not in skipped} | {"run": parts["training"]}
    parts = json.loads(json.dumps(parts).replace("#", "::"))  # as MONAI spells an id once it has read it
    inherited = _OLD_PROTOCOL | {key: settings[key] for key in ("val_size", "test_size")}
    inherited["freeze"] = settings.get("freeze", 0)
    inherited["safeguard"] = bool(settings.get("safeguard"))
    settings = settings | inherited | {"presets": {}}
    optimizer = parts["optimizer"] if isinstance(parts["optimizer"], dict) else {}
    rates = {key: optimizer.get(own) for key, own in (("learning_rate", "lr"), ("weight_decay", "weight_decay"))}
    return record | {
        "format": FORMAT,
        "settings": settings,
        "parts": parts,
        "inherited": inherited,
        "keeps_groups": True,
        "optimizer": {key: rate for key, rate in rates.items() if isinstance(rate, int | float)},
    }


def read_checkpoint(path: Path) -> dict[str, Any]:
    import torch

    try:
        state = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{path} is damaged. Restore it, or delete it to start its stage again.") from error
    if check_format(state, path)["format"] < FORMAT:
        state["stage"] = "final"
        state["pieces"]["log"]["uncounted_seconds"] = state["pieces"]["log"]["seconds"]
    return state


def _upgraded_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    for scores in (metrics[side] for side in ("val", "test") if metrics.get(side)):
        scores |= {"positive": None, "operating_points": {}, "review": None} | scores
    return {"labels_alone": False, "cross_validated": False, "labels_needed": {}} | metrics


def read_metrics(folder: Path) -> dict[str, Any]:
    """metrics.json. Its `test` is None unless it is of a real test split."""
    metrics = _upgraded_metrics(read_versioned(folder / "metrics.json"))
    return metrics | {"test": None} if (metrics["test"] or {}).get("cross_validated") else metrics


def read_report(folder: Path) -> dict[str, Any]:
    report = read_versioned(folder / "report.json")
    return report | {"metrics": _upgraded_metrics(report["metrics"])}


def read_study(folder: Path) -> dict[str, Any]:
    """study.json. Its `inherited` keys go to every run that is added to it."""
    study = read_versioned(folder / "study.json")
    if study["format"] == FORMAT:
        return study
    splits = sorted(folder.glob("runs/*/split.csv"))
    inherited = _OLD_PROTOCOL | ({"groups_from": splits[0].relative_to(folder).as_posix()} if splits else {})
    return study | {"format": FORMAT, "config": upgrade_config(study["config"]), "inherited": inherited}


def seen_in_old_run(folder: Path) -> dict[str, Any]:
    """Format 1 has no seen.pt, but split.csv has a checksum of each case's pixels and label."""
    import torch

    from monai_dtsc.data.discover.patients import canonical_id
    from monai_dtsc.data.tables import read_table

    split, settings = read_table(folder / "split.csv", {"image"}), read_run(folder)["settings"]
    split = split[split["split"].isin(["train", "val"])]
    if settings["method"] == "supervised":
        split = split[split["labeled"] == "True"]
    references = folder / "references.pt"
    labels = torch.load(references, weights_only=True)["labels"] if references.exists() else []
    return {
        "checksums": list(split["checksum"]),
        "labels": sorted({"", *read_model(folder)[0]["classes"], *labels}),
        "patients": sorted({canonical_id(patient) for patient in split["patient"] if patient}),
        "complete": not settings["weights"],
    }
