"""What inference.json leaves to the package: loading the model, and writing predictions and scores."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from monai.engines import SupervisedEvaluator

from monai_dtsc.apps.bundle import running_config
from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.console import logging_to_console
from monai_dtsc.data.tables import write_table
from monai_dtsc.errors import InputError, RunError, some
from monai_dtsc.model.building import targets_in
from monai_dtsc.model.migrations import refuse_old_bundle
from monai_dtsc.model.new_cases import NewCases
from monai_dtsc.model.scoring import cautions, headline, score_cases
from monai_dtsc.model.settings import InferenceSettings
from monai_dtsc.model.trained import Predictions, load_model, seen_by
from monai_dtsc.storage import FORMAT, write_json
from monai_dtsc.training.run_folder import refuse_inside
from monai_dtsc.transforms.dictionary import after_reading, check_reading

log = logging.getLogger(__name__)


def _written_by_inference(path: Path) -> bool:
    """Whether a file in output_dir is the result of an earlier input, which may be replaced."""
    text = path.read_text(encoding="utf-8", errors="replace")
    if path.suffix == ".csv":
        return text.startswith("image,prediction,p_") and ",unlike_training,review," in text and ",error\n" in text
    if path.suffix == ".html":
        return "<title>Explanations</title>" in text and "Made with monai-dtsc" in text
    try:
        keys = set(dict(json.loads(text)))
    except (TypeError, ValueError):
        return False
    return {"format", "test", "demonstration", "leaky", "warnings"} <= keys and "method" not in keys


class InferenceJob:
    """The `job` of inference.json.

    Args:
        config: the bundle's config. Only that of format 1 gives none.
    """

    def __init__(self, config: BundleConfig | None = None) -> None:
        if config is None:
            refuse_old_bundle(running_config().root)
        self.settings = settings = config.settings(InferenceSettings, "inference.json")
        own_code = set(targets_in([config.parser.get(id) for id in ("network_def", "preprocessing")]))  # it runs anyway
        self.model = load_model(settings.model_dir or ".", settings.device, settings.trust_code or own_code)
        self.folder = Path(settings.output_dir or "predictions")

    @logging_to_console()
    def dataset(self, preprocessing: Callable[..., Any] | None) -> NewCases:
        check_reading(preprocessing, self.model.preprocess)
        return NewCases(self.model.description, self.settings, after_reading(preprocessing), self.model.device)

    def _earlier_results(self, dataset: NewCases) -> list[Path]:
        """Our own files in output_dir. Anyone else's that would be overwritten stop the command."""
        refuse_inside(self.folder, self.settings.dataset_dir)
        if (self.folder / "run.json").exists():
            raise InputError(
                f"output_dir {self.folder} is a training run's folder, which is never overwritten. Choose another."
            )
        written = {
            "predictions.csv": True,
            "metrics.json": len(dataset) and dataset.labeled.any(),
            "explanations.html": self.settings.explain,
        }
        present = [self.folder / name for name in written if (self.folder / name).exists()]
        ours = [path for path in present if path.is_file() and _written_by_inference(path)]
        if taken := [path.name for path in present if path not in ours and written[path.name]]:
            raise InputError(f"{self.folder} holds {some(taken)} from something else. Choose another output_dir.")
        return ours

    @logging_to_console()
    def write(self, dataset: NewCases, evaluator: SupervisedEvaluator) -> None:
        earlier = self._earlier_results(dataset)
        predictions = self.model.run(dataset, evaluator)
        table = predictions.table
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in earlier:
            path.unlink()
        write_table(self.folder / "predictions.csv", table)
        good, failed = table[table["error"] == ""], table[table["error"] != ""]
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
        if len(failed):
            first = f"{failed['image'].iloc[0]}: {failed['error'].iloc[0]}"
            raise RunError(
                f"{len(failed)} of the cases have no prediction, such as {first}. "
                "See the column error in predictions.csv."
            )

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
