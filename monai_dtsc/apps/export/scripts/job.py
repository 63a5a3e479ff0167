"""Predicting on a folder with an exported bundle."""

import json
import logging
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.engines import SupervisedEvaluator
from monai.handlers import from_engine
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from monai_dtsc.apps.export.scripts.steps import cases_at
from monai_dtsc.apps.results import earlier_results, raise_for_failed
from monai_dtsc.errors import InputError, print_errors_briefly, reason_for, some
from monai_dtsc.io.cases import uids_of
from monai_dtsc.metrics.novelty import Novelty
from monai_dtsc.networks.tap import plain
from monai_dtsc.storage import csv_text, read_versioned, write_text
from monai_dtsc.tasks.task import DecisionRule, Task

log = logging.getLogger(__name__)
BATCH_VALUES = 2**20
_MONAI_KEYS = {"_meta_", "finalize", "save_execute_config"}


def start_job(workflow: ConfigWorkflow | None, bundle_root: str, trusted: Sequence[str], **arguments: Any) -> Any:
    """The job of monai-dtsc where that is installed, since it also scores and explains. Otherwise `PredictionJob`."""
    try:
        import_module("monai_dtsc")
    except ImportError:
        print_errors_briefly()
        if workflow is not None:
            _refuse_other_keys(workflow.parser.get(), Path(bundle_root))
        return PredictionJob(Path(bundle_root), **arguments)
    return import_module("monai_dtsc.apps.inference").ExportedJob(trusted)


def _refuse_other_keys(entries: dict[str, Any], root: Path) -> None:
    """MONAI ignores a key that nothing reads, and a `sensitivity` that is ignored would go unnoticed."""
    known = {*ConfigParser.load_config_file(root / "configs" / "inference.json"), *_MONAI_KEYS}
    text = json.dumps(entries, default=str)
    others = [key for key in entries if key not in known and f"@{key}" not in text]
    if entries.get("labels"):
        others.append("labels")
    if others:
        raise InputError(
            f"With MONAI alone, this bundle does not take {some(others)}. Check the spelling, or install monai-dtsc."
        )


class _WithFeatures(nn.Module):
    """Runs model.ts for its logits, and keeps each case's distance from the training cases."""

    def __init__(self, network: Any, novelty: Novelty) -> None:
        super().__init__()
        self.network, self.novelty = network, novelty
        self.distances: list[Tensor] = []

    def forward(self, images: Tensor) -> Tensor:
        logits, features = self.network.with_features(images)
        self.distances.append(self.novelty.distance(features.cpu()))
        return logits


class _Cases(Dataset):
    """A case that cannot be read is passed on blank, and `problems` says why."""

    def __init__(self, cases: pd.DataFrame, transform: Callable[..., Any], shape: Sequence[int]) -> None:
        self.cases, self.transform, self.blank = cases, transform, torch.zeros(*shape)
        self.problems, self.foreign = [""] * len(cases), np.zeros(len(cases), bool)
        self.contents = [tags.get("content", "image") for tags in cases.get("tags", [])]
        self.mixed = len(set(self.contents)) > 1

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        try:
            if self.mixed and self.contents[index] != "image":
                raise InputError(f"is no ordinary image ({self.contents[index]})")
            case = self.transform({"image": self.cases["sources"][index]})
        except Exception as error:  # decoders raise every kind
            while isinstance(error, RuntimeError) and isinstance(error.__cause__, Exception):  # Compose wraps it
                error = error.__cause__
            self.problems[index] = reason_for(error)
            return {"image": self.blank}
        self.foreign[index] = case.get("image_is_foreign", False)
        return {"image": plain(torch.as_tensor(case["image"])).float()}

    def loader(self) -> DataLoader:
        return DataLoader(self, batch_size=max(1, BATCH_VALUES // self.blank.numel()))


class PredictionJob:
    """Writes predictions.csv with MONAI alone. It reads no labels.

    Args:
        root: the bundle's folder.
        task: turns probabilities into predictions.
        dataset_dir: an image, or a folder of them.
        output_dir: where the table goes.
        device: the default is a GPU if there is one.
    """

    def __init__(self, root: Path, task: Task, dataset_dir: Any, output_dir: Any, device: Any) -> None:
        self.models, self.task = root / "models", task
        self.place, self.folder = None if dataset_dir is None else Path(str(dataset_dir)), Path(str(output_dir))
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.metadata = json.loads((root / "configs" / "metadata.json").read_bytes())
        self.about = read_versioned(self.models / "model.json")
        self.calibration = read_versioned(self.models / "calibration.json")

    def network(self, network_def: nn.Module) -> nn.Module:
        network_def.load_state_dict(torch.load(self.models / "model.pt", "cpu", weights_only=True))
        novelty = Novelty(**torch.load(self.models / "novelty.pt", "cpu", weights_only=True))
        return _WithFeatures(network_def, novelty).to(self.device)

    def dataset(self, preprocessing: Callable[..., Any]) -> _Cases:
        image = self.metadata["network_data_format"]["inputs"]["image"]
        shape = [image["num_channels"], *image["spatial_shape"]]
        if self.place is None:  # MONAI's checks build a bundle without data
            return _Cases(pd.DataFrame(), preprocessing, shape)
        if self.about["reading"].get("sequences"):
            raise InputError("Each case of this model joins several files. To match them, install monai-dtsc.")
        cases = cases_at(self.place, self.about["reading"].get("spatial_dims"), self.about["preprocess"]["decoder"])
        if cases.empty:
            raise InputError(f"No images in {self.place}. To read a table of cases or an .npz, install monai-dtsc.")
        return _Cases(cases, preprocessing, shape)

    def write(self, dataset: _Cases, evaluator: SupervisedEvaluator) -> None:
        if self.place is None:
            raise InputError("Give --dataset_dir: an image, or a folder of the cases to predict on.")
        if self.folder.resolve().is_relative_to(self.place.resolve()):
            raise InputError(f"output_dir {self.folder} is inside dataset_dir, which is never written to. Move it.")
        earlier = earlier_results(self.folder, {"predictions.csv"})
        table = self._table(dataset, *self._predict(evaluator))
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in earlier:
            path.unlink()
        write_text(self.folder / "predictions.csv", csv_text(table))
        log.warning(f"Wrote {self.folder / 'predictions.csv'}. To read labels and score them, install monai-dtsc.")
        if self.about["demonstration"]:
            log.warning("The model was trained on generated demonstration data.")
        raise_for_failed(table)

    def _predict(self, evaluator: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each case's probabilities, and whether its features are unlike those of training."""
        rows: list[Tensor] = []
        network = evaluator.network
        network.distances.clear()

        def keep() -> None:
            rows.extend(plain(row).cpu() for row in from_engine("pred")(evaluator.state.output))

        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with exact, evaluator.add_event_handler(Events.ITERATION_COMPLETED, keep):
            evaluator.run()
        probabilities = torch.stack(rows).double().numpy()
        if (
            probabilities.shape[1:] != (len(self.about["classes"]),)
            or ((probabilities < 0) | (probabilities > 1)).any()
        ):
            raise InputError('postprocessing must leave "pred" as one probability for each class.')
        return probabilities, (torch.cat(network.distances) > network.novelty.limit).numpy()

    def _table(self, dataset: _Cases, probabilities: np.ndarray, unlike: np.ndarray) -> pd.DataFrame:
        cases, task, names = dataset.cases, self.task, np.array(self.about["classes"], object)
        rule, limit = DecisionRule(**self.metadata["decision_rule"]), self.calibration["doubt_limit"]
        decisions = task.decide(probabilities, rule)
        possible, doubt, uncertain = task.flags(probabilities, rule, self.calibration["levels"], limit)
        unlike = unlike | dataset.foreign
        table = pd.DataFrame(
            {
                "image": cases["image"],
                "prediction": [task.label_of(names[row]) for row in decisions],
                **{f"p_{name}": column for name, column in zip(names, probabilities.T, strict=True)},
                "patient": [tags.get("PatientID", "") for tags in cases["tags"]],
                "label": "",
                "possible": ["|".join(names[row]) for row in possible],
                "doubt": doubt,
                "uncertain": uncertain,
                "unlike_training": unlike,
                "review": uncertain | unlike,
                **({"leaky": True} if self.about["leaky"] else {}),
                **uids_of(cases),
                "error": dataset.problems,
            },
            dtype=object,
        )
        failed = table["error"] != ""
        table.loc[failed, "prediction" : f"p_{names[-1]}"] = None
        table.loc[failed, "possible":"review"] = [None, None, None, None, True]
        return table
