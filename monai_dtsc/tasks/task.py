"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pandas as pd
from torch import Tensor, nn


class Task(nn.Module, ABC):
    """Called with logits and labels, a task is its supervised loss.

    A case's label is text, and "" is no label. `encode` turns labels into marks, shaped (cases, classes), in which 1
    is present, 0 is absent and -1 is not known.

    To a method, every task is a set of categorical choices: one choice among C classes, or C choices between present
    and absent. A method that works on `choices` therefore serves all tasks.
    """

    name: ClassVar[str]
    min_classes: ClassVar[int]
    separator: ClassVar[str | None]  # between the classes in a label, if a case can have several

    @property
    def multi_label(self) -> bool:
        return self.separator is not None

    @abstractmethod
    def names_in(self, label: str) -> list[str]:
        """The classes that a label says are present."""

    def classes_in(self, labels: pd.Series) -> list[str]:
        return sorted({name for label in labels.unique() for name in self.names_in(label)})

    @abstractmethod
    def marks_of(self, label: str, classes: Sequence[str]) -> list[int]:
        """One row of `encode`."""

    def encode(self, labels: pd.Series, classes: Sequence[str]) -> np.ndarray:
        codes, texts = pd.factorize(labels)
        rows = np.array([self.marks_of(label, classes) for label in texts], np.int8)
        return rows.reshape(len(texts), len(classes))[codes]

    @abstractmethod
    def as_labels(self, marks: np.ndarray) -> Tensor:
        """Marks in the form that a batch holds."""

    @abstractmethod
    def choices(self, logits: Tensor) -> Tensor:
        """Log-probabilities, (rows, choices, options)."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """(rows, classes)"""

    @abstractmethod
    def targets(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """The wanted probabilities, and 1 where they are known. Both are (rows, classes)."""

    @abstractmethod
    def known_or(self, labels: Tensor, guess: Tensor) -> Tensor:
        """Labels as probabilities shaped like `choices`, with those of `guess` where a label is not known."""
