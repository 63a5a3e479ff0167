"""The cases to predict on. They are read straight from their files, and nothing is cached."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from monai_dtsc.data.cache import content_of
from monai_dtsc.data.catalog import read_catalog
from monai_dtsc.data.discover.patients import canonical_id
from monai_dtsc.data.loaders import batch_size_for
from monai_dtsc.data.near_copies import SIDE, thumbnail
from monai_dtsc.data.parallel import decoding_chunk, parallel_map
from monai_dtsc.data.splits.seen import SKETCH, sketches_of
from monai_dtsc.errors import reason_for
from monai_dtsc.model.description import Description
from monai_dtsc.model.scoring import check_scoring
from monai_dtsc.model.settings import InferenceSettings
from monai_dtsc.tasks import TASKS
from monai_dtsc.transforms import Preprocess
from monai_dtsc.transforms.dictionary import transform_cases
from monai_dtsc.transforms.preprocess import to_unit


class _Read(NamedTuple):
    pixels: np.ndarray | None
    problem: str = ""
    foreign: bool = False  # a colour picture for a grey model
    content: str = ""
    thumbnail: np.ndarray = np.zeros(SIDE**2, np.int8)


class NewCases(Dataset):
    """After a pass of `loader`, `cases` says which could not be read, and labelled ones have their fingerprints.

    Args:
        about: the model that will predict.
        settings: where the cases are.
        transform: the steps that follow the reading.
        device: where they will be predicted on.
    """

    def __init__(
        self,
        about: Description,
        settings: InferenceSettings,
        transform: Callable[..., Any] | None,
        device: torch.device,
    ) -> None:
        self.preprocess, self.transform = Preprocess(**about.preprocess), transform
        self.batch_size, self.sources = batch_size_for(self.preprocess.size, device), []
        if not settings.dataset_dir and not settings.labels:
            return  # MONAI's checks build a bundle without data
        given, task = {key: getattr(settings, key) for key in settings.model_fields_set}, TASKS[about.task]()
        self.settings = settings.of({**about.reading, **given, "multi_label": not task.exclusive})
        self.catalog = read_catalog(self.settings, known=about.classes)
        cases = self.catalog.cases.assign(label=self.catalog.cases["label"].fillna(""), foreign=False, content="")
        if self.catalog.origin.startswith("class folders") and not cases["label"].isin(about.classes).any():
            cases["label"] = ""  # the folders are something other than classes
        likely = cases["likely_patient"].where(cases["likely_patient"] != "", cases["image"])
        cases["group"] = ("patient " + cases["patient"].map(canonical_id)).where(cases["patient"] != "", likely)
        check_scoring(cases, self.settings)
        marks = task.encode(cases["label"], about.classes)
        self.cases, self.sources, self.labeled = cases, list(cases["sources"]), marks.max(axis=1) >= 0
        self.labels = task.as_labels(marks) if self.labeled.all() else None
        self.sketches = torch.zeros(len(cases) if self.labeled.any() else 0, SKETCH).half()

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"image": transform_cases(self.transform, self.preprocess(self.sources[index])[None])[0]}

    def _read(self, index: int) -> _Read:
        try:
            scan = self.preprocess.load(self.sources[index])
            foreign = self.preprocess.is_foreign(scan)
            read = _Read(self.preprocess.compact(scan), foreign=foreign)
            if self.labeled[index]:
                return read._replace(content=content_of(scan), thumbnail=thumbnail(scan.values.astype(np.float32)))
            return read
        except Exception as error:  # decoders raise every kind
            return _Read(None, reason_for(error))

    def loader(self) -> "_Batches":
        return _Batches(self)

    def batches(self) -> Iterator[dict[str, Tensor]]:
        blank, notes = torch.zeros(self.preprocess.channels, *self.preprocess.size), []
        chunk = decoding_chunk(len(self.preprocess.size))
        reads = parallel_map(self._read, range(len(self)), self.settings.workers, "Predicting", chunk)
        for start in range(0, len(self), self.batch_size):
            rows = slice(start, start + self.batch_size)
            batch = [next(reads) for _ in self.sources[rows]]
            notes += [(read.problem, read.foreign, read.content) for read in batch]
            if self.labeled[rows].any():
                self.sketches[rows] = sketches_of(np.stack([read.thumbnail for read in batch]))
            if len(notes) == len(self):  # the evaluator asks for nothing after the last batch
                problems, self.cases["foreign"], self.cases["content"] = zip(*notes, strict=True)
                self.cases["problem"] = self.cases["problem"].where(self.cases["problem"] != "", list(problems))
            images = torch.stack([blank if read.pixels is None else to_unit(read.pixels) for read in batch])
            labels = {} if self.labels is None else {"label": self.labels[rows]}
            yield {"image": transform_cases(self.transform, images), **labels}


class _Batches:
    """A loader that MONAI's evaluator can ask for its length."""

    def __init__(self, cases: NewCases) -> None:
        self.cases = cases

    def __len__(self) -> int:
        return -(-len(self.cases) // self.cases.batch_size)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self.cases.batches()
