"""What inference.json leaves to the package: loading the model, and writing predictions and scores."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from monai.engines import SupervisedEvaluator
from monai.transforms import Compose
from torch import nn

from monai_dtsc.apps.bundle import running_config
from monai_dtsc.apps.results import earlier_results, raise_for_failed
from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.console import logging_to_console
from monai_dtsc.data.tables import write_table
from monai_dtsc.errors import some
from monai_dtsc.handlers.tracking import Tracker
from monai_dtsc.model.building import targets_in
from monai_dtsc.model.migrations import refuse_old_bundle
from monai_dtsc.model.new_cases import NewCases
from monai_dtsc.model.scoring import cautions, headline, score_cases
from monai_dtsc.model.settings import InferenceSettings
from monai_dtsc.model.trained import Predictions, load_model, seen_by
from monai_dtsc.storage import FORMAT, write_json
from monai_dtsc.training.run_folder import refuse_inside
from monai_dtsc.transforms.dictionary import ReadCased, after_reading, check_reading, steps_of
from monai_dtsc.transforms.preprocess import Preprocess

log = logging.getLogger(__name__)


class InferenceJob:
    """The `job` of inference.json.

    Args:
        config: the bundle's config. Only that of format 1 gives none.
        trusted: the `_target_` names that the model may call, beside those that the config calls itself.
    """

    def __init__(self, config: BundleConfig | None = None, trusted: Collection[str] = ()) -> None:
        if config is None:
            refuse_old_bundle(running_config().root)
        self.settings = settings = config.settings(InferenceSettings, "inference.json")
        own_code = set(targets_in([config.parser.get(id) for id in ("network_def", "preprocessing")]))  # it runs anyway
        place = settings.model_dir or config.get("bundle_root")
        self.model = load_model(place, settings.device, settings.trust_code or {*own_code, *trusted})
        self.folder = Path(settings.output_dir or "predictions")
        refuse_inside(self.folder, settings.dataset_dir)
        self.config = config

    @logging_to_console()
    def dataset(self, preprocessing: Callable[..., Any] | None) -> NewCases:
        check_reading(preprocessing, self.model.preprocess)
        return NewCases(self.model.description, self.settings, after_reading(preprocessing), self.model.device)

    def _earlier_results(self, dataset: NewCases) -> list[Path]:
        written = {"predictions.csv"}
        if len(dataset) and dataset.labeled.any():
            written.add("metrics.json")
        if self.settings.explain:
            written.add("explanations.html")
        return earlier_results(self.folder, written)

    @logging_to_console()
    def write(self, dataset: NewCases, evaluator: SupervisedEvaluator) -> None:
        earlier = self._earlier_results(dataset)
        tracker = Tracker.begin(self.config.trackers(), self.folder, self.settings.model_dump(mode="json"))
        tracker.take_over(evaluator)
        with tracker.running(self.folder / "metrics.json" if len(dataset) and dataset.labeled.any() else None):
            self._replace(earlier, dataset, evaluator)
            tracker.log("evaluator", evaluator.state.metrics)

    def _replace(self, earlier: list[Path], dataset: NewCases, evaluator: SupervisedEvaluator) -> None:
        predictions = self.model.run(dataset, evaluator)
        table = predictions.table
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in earlier:
            path.unlink()
        write_table(self.folder / "predictions.csv", table)
        good = table[table["error"] == ""]
        log.info(
            f"Wrote {self.folder / 'predictions.csv'}: {len(good)} cases, "
            f"of which {good['review'].sum()} should go to a person."
        )
        for name, value in evaluator.state.metrics.items():
            log.info(f"{name}: {value}")
        self._score(dataset, predictions)
        if self.settings.explain:
            from monai_dtsc.reports.explain import write_explanations  # matplotlib is slow to import

            write_explanations(self.folder / "explanations.html", self.model, dataset, good.head(self.settings.explain))
        raise_for_failed(table)

    def _model_notes(self, cases: pd.DataFrame, predictions: Predictions) -> list[str]:
        about, notes = self.model.description, predictions.decider.cautions()
        if about.demonstration:
            notes.append("The model was trained on generated demonstration data.")
        if about.leaky:
            notes.append("LEAKY: the model's own split shared patients or images between its sides.")
        if others := set(self.model.task.classes_in(cases["label"])) - set(about.classes):
            notes.append(
                f"The model has no class {some(sorted(others))}, so those labels are not scored. "
                "Rename them with the key classes."
            )
        return notes

    def _score(self, dataset: NewCases, predictions: Predictions) -> None:
        """Write metrics.json if any case has a label. Cases that the model has seen are left out of it."""
        cases, about = dataset.cases, self.model.description
        notes, labeled = self._model_notes(cases, predictions), dataset.labeled & (cases["problem"] == "").to_numpy()
        if labeled.any():
            seen = seen_by(self.model.folder)
            spoiled = labeled & seen.among(cases, dataset.sketches)
            scored = labeled & ~spoiled
            scores = score_cases(
                predictions.probabilities[scored], cases[scored], predictions.decider, dataset.settings
            )
            if spoiled.any():
                notes.append(
                    f"{spoiled.sum()} of the {labeled.sum()} labelled cases are left out of the scores, such as "
                    f"{some(cases['image'][spoiled], 1)}: the model has seen their pixels or their patient id. If "
                    "another site only uses the same ids, put a prefix before them."
                )
            if not seen.complete:
                notes.append(
                    "This model does not record all the cases that it has seen, so it is not known whether these are "
                    "among them. If they are, the scores are too high."
                )
            if (cases["patient"][scored] == "").any():
                notes.append(
                    "Some cases have no patient id, so the intervals may be too narrow, and other images of a "
                    "training patient would go unnoticed."
                )
            if scores:
                notes += cautions("These cases", scores)
                log.info(headline("Scores", scores))
            leaks = {"leaky": about.leaky, "leaks_checked": seen.complete, "seen_cases": int(spoiled.sum())}
            facts = {"demonstration": about.demonstration, **leaks, "warnings": notes}
            write_json(self.folder / "metrics.json", {"format": FORMAT, "test": scores, **facts})
        for note in notes:
            log.warning(f"Warning: {note}")


class ExportedJob(InferenceJob):
    """The `job` of an exported bundle where this package is installed. That config's parts come from its `scripts`."""

    def __init__(self, trusted: Collection[str]) -> None:
        super().__init__(running_config(), trusted)
        self.device = self.model.device

    def network(self, network_def: nn.Module) -> nn.Module:
        """TorchScript takes no hooks, so the network that it was traced from runs in its place."""
        return self.model.network if isinstance(network_def, torch.jit.ScriptModule) else self.model.adopt(network_def)

    def dataset(self, preprocessing: Callable[..., Any] | None) -> NewCases:
        """The bundle's copies of the reading steps give way to ours."""
        steps = steps_of(preprocessing)
        for place, step in enumerate(steps):
            if type(step).__module__ == "scripts.steps":
                steps[place] = ReadCased(step.keys, Preprocess(**vars(step.preprocess)))
        return super().dataset(Compose(steps))
