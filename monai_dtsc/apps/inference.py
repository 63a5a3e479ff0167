"""Predicting on new cases, with the preprocessing that the model was trained with."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.engines import SupervisedEvaluator
from torch import Tensor
from torch.utils.data import Dataset

from monai_dtsc.apps.bundle import Config
from monai_dtsc.data.cache import reason_for
from monai_dtsc.data.catalog import read_catalog
from monai_dtsc.data.labels.tables import read_table, write_table
from monai_dtsc.data.parallel import decoding_chunk, parallel_map
from monai_dtsc.data.survey import COLORFUL
from monai_dtsc.errors import InputError, RunError, some
from monai_dtsc.model.forward import batch_size_for, collect, make_evaluator
from monai_dtsc.model.scoring import cautions, check_scoring, headline, score_cases
from monai_dtsc.model.trained import Model, load_model
from monai_dtsc.storage import FORMAT, write_json
from monai_dtsc.training.run_folder import refuse_inside
from monai_dtsc.training.settings import InferenceSettings
from monai_dtsc.transforms.preprocess import colorfulness, to_unit

log = logging.getLogger(__name__)


class NewCases(Dataset):
    """Cases read straight from their files: nothing is cached. `loader` notes which could not be read."""

    def __init__(self, model: Model, settings: InferenceSettings) -> None:
        self.preprocess, self.sources = model.preprocess, []
        self.batch_size = batch_size_for(self.preprocess.size, model.device)
        if not settings.dataset_dir and not settings.labels:
            return  # MONAI's checks build a bundle without data
        given = {key: getattr(settings, key) for key in settings.model_fields_set}
        about = model.description
        self.settings = settings.of({**about.reading, **given, "multi_label": model.task.multi_label})
        self.catalog = read_catalog(self.settings, known=about.classes)
        self.cases = self.catalog.cases.assign(label=self.catalog.cases["label"].fillna(""), foreign=False)
        if self.catalog.origin.startswith("class folders") and not self.cases["label"].isin(about.classes).any():
            self.cases["label"] = ""  # the folders are something other than classes
        check_scoring(self.cases, self.settings)
        self.sources = list(self.cases["sources"])

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"image": self.preprocess(self.sources[index])}

    def _read(self, index: int) -> tuple[np.ndarray | None, str, bool]:
        try:
            scan = self.preprocess.load(self.sources[index])
            return (
                self.preprocess.compact(scan),
                "",
                self.preprocess.channels == 1 and colorfulness(scan) > 2 * COLORFUL,
            )
        except Exception as error:  # decoders raise every kind
            return None, reason_for(error), False

    def loader(self) -> "_Batches":
        return _Batches(self)


class _Batches:
    def __init__(self, cases: NewCases) -> None:
        self.source = cases

    def __len__(self) -> int:
        return -(-len(self.source) // self.source.batch_size)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        source, batch = self.source, []
        blank = torch.zeros(source.preprocess.channels, *source.preprocess.size)
        chunk = decoding_chunk(len(source.preprocess.size))
        for index, (pixels, problem, foreign) in enumerate(
            parallel_map(source._read, range(len(source)), source.settings.workers, "Predicting", chunk)
        ):
            if problem or foreign:
                source.cases.loc[index, ["problem", "foreign"]] = source.cases.at[index, "problem"] or problem, foreign
            batch.append(blank if pixels is None else to_unit(pixels))
            if len(batch) == source.batch_size or index == len(source) - 1:
                yield {"image": torch.stack(batch)}
                batch = []


def _predict(model: Model, dataset: NewCases, evaluator: SupervisedEvaluator) -> pd.DataFrame:
    if not len(dataset):
        raise InputError("Give --dataset_dir: a file, a folder or a table of the cases to predict on.")
    output, cases = collect(evaluator, model.description.feature_layer), dataset.cases
    bad = cases["problem"] != ""
    table = model.table(cases, output, cases["foreign"].to_numpy(bool))[~bad].assign(error="")
    failed = cases.loc[bad, ["image", "patient", "label"]].assign(error=cases["problem"][bad])
    missing = pd.DataFrame(
        dataset.catalog.missing, range(len(cases), len(cases) + len(dataset.catalog.missing)), ["image", "error"]
    )
    return pd.concat([table, *(rows.assign(review=True) for rows in (failed, missing) if len(rows))]).sort_index()


def predict(model: Model, settings: InferenceSettings) -> pd.DataFrame:
    dataset = NewCases(model, settings)
    return _predict(model, dataset, make_evaluator(model.network, dataset.loader(), model.device))


class InferenceJob:
    """The `job` of inference.json."""

    def __init__(self) -> None:
        self.settings = settings = Config("inference.json").settings(InferenceSettings)
        self.model = load_model(settings.model_dir or ".", settings.device)
        self.folder = Path(settings.output_dir or "predictions")

    @cached_property
    def dataset(self) -> NewCases:
        refuse_inside(self.folder, self.settings.dataset_dir)
        if (self.folder / "run.json").exists():
            raise InputError(
                f"output_dir {self.folder} is a training run's folder, which is never overwritten. Choose another."
            )
        return NewCases(self.model, self.settings)

    def write(self, evaluator: SupervisedEvaluator) -> None:
        table = _predict(self.model, self.dataset, evaluator)
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in ("metrics.json", "explanations.html"):  # of an earlier input
            (self.folder / name).unlink(missing_ok=True)
        write_table(self.folder / "predictions.csv", table)
        good = table[table["error"] == ""]
        log.info(
            f"Wrote {self.folder / 'predictions.csv'}: {len(good)} cases, "
            f"of which {good['review'].sum()} should go to a person."
        )
        self._score(good)
        if self.settings.explain:
            from monai_dtsc.reports.explain import write_explanations

            write_explanations(
                self.folder / "explanations.html", self.model, self.dataset, good.head(self.settings.explain)
            )
        failed = table[table["error"] != ""]
        if len(failed):
            first = f"{failed['image'].iloc[0]}: {failed['error'].iloc[0]}"
            raise RunError(
                f"{len(failed)} of the cases have no prediction, such as {first}. "
                "See the column error in predictions.csv."
            )

    def _score(self, good: pd.DataFrame) -> None:
        about, cases = self.model.description, self.dataset.cases.loc[good.index]
        cases = cases.assign(
            group=("patient " + cases["patient"].str.casefold()).where(cases["patient"] != "", cases["image"])
        )
        probabilities = good[[f"p_{name}" for name in about.classes]].to_numpy(float)
        scores = score_cases(probabilities, cases, about.classes, about.thresholds, self.settings)
        notes = ["The model was trained on generated demonstration data."] * about.demonstration
        notes += ["LEAKY: the model's own split shared patients or images between its sides."] * about.leaky
        if others := set(self.model.task.classes_in(cases["label"])) - set(about.classes):
            notes.append(
                f"The model has no class {some(sorted(others))}, so those labels are not scored. "
                "Rename them with the key classes."
            )
        if scores:
            notes += self._seen(cases["image"]) + cautions("These cases", scores)
            notes += ["Some cases have no patient id, so the intervals may be too narrow."] * bool(
                (cases["patient"] == "").any()
            )
            flags = {"demonstration": about.demonstration, "leaky": about.leaky, "warnings": notes}
            write_json(self.folder / "metrics.json", {"format": FORMAT, "test": scores, **flags})
            log.info(headline("Scores", scores))
        for note in notes:
            log.warning(f"Warning: {note}")

    def _seen(self, images: Sequence[Any]) -> list[str]:
        path = self.model.folder / "split.csv"
        split = read_table(path, {"image"}) if path.exists() else None
        seen = 0 if split is None else split["image"][split["split"].isin(["train", "val"])].isin(images).sum()
        return [
            f"{seen} cases are named like training or validation cases. If they are those, the scores are too high."
        ] * bool(seen)
