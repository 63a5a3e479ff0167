"""Finding a trained model's files, in a run's folder or an exported bundle."""

from pathlib import Path
from typing import Any

from monai_dtsc.errors import InputError
from monai_dtsc.model.migrations import read_model, read_run

CALIBRATED, ENSEMBLE = "monai_dtsc.networks.calibrated", "monai_dtsc.networks.Ensemble"
LINEAR_PROBE = "monai_dtsc.networks.LinearProbe"


def files_folder(place: str | Path) -> Path | None:
    place = Path(place)
    folders = [place.parent] if place.name == "model.pt" else [place, place / "models"]
    return next((folder for folder in folders if (folder / "model.json").is_file()), None)


def is_trained_model(place: str | Path) -> bool:
    return files_folder(place) is not None


def leading_member(network: dict[str, Any]) -> dict[str, Any]:
    """From a config entry of a model's network, that of the one bare network which is fine-tuned."""
    if network.get("_target_") == CALIBRATED:
        return leading_member(network["network"])
    if network.get("_target_") == LINEAR_PROBE:
        return network["encoder"]
    return network["members"][-1] if network.get("_target_") == ENSEMBLE else network


def trained_network(place: str | Path) -> dict[str, Any]:
    """The config entry of the network that is fine-tuned. For a file of weights it is empty."""
    folder = files_folder(place)
    return leading_member(read_model(folder)[0]["network"]) if folder else {}


def trained_architecture(place: str | Path) -> dict[str, str]:
    """The keys that rebuild a model's backbone. A file of weights, or a network of the user's own, has none."""
    network = trained_network(place)
    return {key: network[key] for key in ("backbone", "volumes") if isinstance(network.get(key), str)}


def read_record(folder: Path, finished: bool = True) -> dict[str, Any]:
    if not (folder / "run.json").is_file():
        raise InputError(f"{folder} is not a run's folder: it has no run.json. Give the output_dir of a training run.")
    record = read_run(folder)
    if finished and not record["finished"]:
        raise InputError(f"The run in {folder} has not finished. Run its command again to finish it.")
    return record
