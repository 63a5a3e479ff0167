"""What every task provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn


@dataclass
class DecisionRule:
    """How probabilities become a prediction. Both lists follow the classes."""

    weights: list[float]  # multiply the probabilities where classes compete
    thresholds: list[float | None]  # a class that has one is predicted exactly when its probability reaches it


class Flags(NamedTuple):
    """How far each case's prediction can be relied on."""

    possible: np.ndarray  # (cases, classes): its conformal set, which holds the prediction
    doubt: np.ndarray  # (cases,)
    uncertain: np.ndarray  # (cases,)


class Task(nn.Module, ABC):
    """Called with logits and labels, a task is its supervised loss.

    A case's label is text, and "" is no label. `encode` turns labels into marks, shaped (cases, classes), in which 1
    is present, 0 is absent and -1 is not known.

    To a method, every task is a set of categorical choices: one choice among C classes, or C choices between present
    and absent. A method that works on `choices` therefore serves all tasks.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    activation: ClassVar[str]  # from logits to probabilities
    exclusive: ClassVar[bool]  # whether each case has exactly one class
    min_classes: ClassVar[int]
    separator: ClassVar[str | None]  # between the classes in a label, if a case can have several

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
    def label_of(self, names: Sequence[str]) -> str:
        """The label that says that these classes are present."""

    @abstractmethod
    def as_labels(self, marks: np.ndarray) -> Tensor:
        """Marks in the form that a batch holds."""

    @abstractmethod
    def choices(self, logits: Tensor) -> Tensor:
        """Log-probabilities, (rows, choices, options)."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Shaped like the logits, whose last axis is the classes."""

    @abstractmethod
    def targets(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """The wanted probabilities, and 1 where they are known. Both are (rows, classes)."""

    @abstractmethod
    def known_or(self, labels: Tensor, guess: Tensor) -> Tensor:
        """Labels as probabilities shaped like `choices`, with those of `guess` where a label is not known."""

    @abstractmethod
    def case_losses(self, logits: Tensor, marks: Tensor) -> Tensor:
        """The negative log-likelihood of each case's marks, (cases,)."""

    @abstractmethod
    def prevalence(self, marks: np.ndarray) -> np.ndarray:
        """Each class's share of the cases. It is never 0 or 1."""

    @abstractmethod
    def with_shares(self, prevalence: np.ndarray, shares: dict[int, float]) -> np.ndarray:
        """`prevalence`, with other shares for the classes at these places."""

    @abstractmethod
    def logits_for(self, probabilities: np.ndarray) -> np.ndarray:
        """The inverse of `probabilities`."""

    def centered(self, logits: Tensor) -> Tensor:
        """The logits without any part that cannot change the probabilities."""
        return logits

    def moved(self, probabilities: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """By Bayes' rule, from a site with the `old` prevalence to one with the `new`."""
        logits = self.logits_for(probabilities) + self.logits_for(new) - self.logits_for(old)
        return self.probabilities(torch.from_numpy(logits)).numpy()

    def drawn_shares(self, prevalence: np.ndarray, balance: float) -> np.ndarray:
        """The classes' shares of the labelled rows in training."""
        return prevalence

    def case_weights(self, marks: np.ndarray, prevalence: np.ndarray) -> np.ndarray:
        """Weights under which these cases have the `prevalence`, as far as weights can give it."""
        return np.ones(len(marks))

    @abstractmethod
    def default_rule(self, prevalence: np.ndarray, probabilities: np.ndarray, marks: np.ndarray) -> DecisionRule:
        """A rule that does not ignore rare classes. The other two arguments are of held-out cases, if there are any."""

    def plain_rule(self, classes: int) -> DecisionRule:
        """The rule that predicts whatever is likeliest."""
        even, none = self.probabilities(torch.zeros(classes).double()).numpy(), np.zeros((0, classes))
        return self.default_rule(even, none, none)

    @abstractmethod
    def decide(self, probabilities: np.ndarray, rule: DecisionRule) -> np.ndarray:
        """Whether each class is predicted for each case."""

    @abstractmethod
    def doubt(self, probabilities: np.ndarray, decisions: np.ndarray, rule: DecisionRule) -> np.ndarray:
        """From 0 to 1 for each case: how likely its decision is to be wrong."""

    def possible(self, probabilities: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """The conformal sets: whether each class reaches its level, and so cannot be ruled out."""
        return probabilities >= levels

    def flags(
        self, probabilities: np.ndarray, rule: DecisionRule, levels: Sequence[float], doubt_limit: float | None
    ) -> Flags:
        """Without a `doubt_limit`, a case is uncertain if another class cannot be ruled out."""
        decisions = self.decide(probabilities, rule)
        possible = decisions | self.possible(probabilities, np.array(levels))
        doubt = self.doubt(probabilities, decisions, rule)
        return Flags(
            possible, doubt, (possible != decisions).any(axis=1) if doubt_limit is None else doubt > doubt_limit
        )
