"""From calibrated probabilities to predictions, conformal sets and flags, under the keys that the user gave."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import expit

from monai_dtsc.errors import InputError, some
from monai_dtsc.metrics.calibration import ScoreSample, patients_needed
from monai_dtsc.model.calibration import Calibration, OperatingPoint
from monai_dtsc.model.prevalence import estimate_prevalence, given_prevalence, place_of
from monai_dtsc.model.settings import ScoreSettings
from monai_dtsc.tasks.task import DecisionRule, Flags, Task


def positive_classes(settings: ScoreSettings, task: Task, classes: Sequence[str]) -> list[str]:
    """The key `positive`, in the classes' own spelling. A lone finding needs no naming."""
    names = [classes[place_of(name, classes, "positive")] for name in settings.positive]
    if len(names) > 1 and task.exclusive:
        raise InputError(f"positive names {some(names)}. Give one class, or merge them with the key classes.")
    return names or (list(classes) if len(classes) == 1 else [])


def operating_points(
    settings: ScoreSettings, task: Task, classes: Sequence[str], positive: list[str]
) -> dict[str, OperatingPoint]:
    """The keys `sensitivity` and `specificity`, by class. Without `positive`, one number applies to every finding."""
    points: dict[str, OperatingPoint] = {}
    for score in ("sensitivity", "specificity"):
        rates = getattr(settings, score)
        if isinstance(rates, float):
            if task.exclusive and not positive:
                raise InputError(
                    f"{score} {rates} is for which class? Add --positive, with one of {some(classes, 20)}."
                )
            rates = dict.fromkeys(positive or classes, rates)
        for typed, rate in (rates or {}).items():
            name = classes[place_of(typed, classes, score)]
            if name in points:
                raise InputError(
                    f"{name} has both a sensitivity and a specificity, and one decides the other. Give one."
                )
            points[name] = OperatingPoint(score=score, rate=rate)
    if len(points) > 1 and task.exclusive:
        raise InputError(f"With one class a case, only one can have an operating point. Choose among {some(points)}.")
    return points


@dataclass
class Decider:
    """Its methods take probabilities as the model gives them, which are at the calibration's own prevalence.

    Conformal sets and thresholds are set on those. Their guarantees are by class, so they hold at any `site`.
    """

    task: Task
    classes: list[str]
    calibration: Calibration
    positive: list[str] = field(default_factory=list)
    site: np.ndarray | None = None  # another prevalence to report probabilities at

    def with_keys(self, settings: ScoreSettings) -> Self:
        """With the user's `positive`, operating points and `prevalence`, unless that is still to be estimated."""
        task, classes, calibration = self.task, self.classes, self.calibration
        positive = positive_classes(settings, task, classes) or self.positive
        points = operating_points(settings, task, classes, positive)
        if (points or settings.prevalence) and calibration.prevalence is None:
            raise InputError(
                "This model holds no held-out scores, which sensitivity, specificity and prevalence need. "
                "Train it again, or leave those keys out."
            )
        kept = {} if points and task.exclusive else calibration.operating_points
        decider = replace(
            self, positive=positive, calibration=calibration.model_copy(update={"operating_points": kept | points})
        )
        for name in points:
            if decider._samples(name)[0].patients < 2:
                raise InputError(
                    f"Too few held-out patients to set the {points[name].score} of {name}. Label more of it."
                )
        if settings.prevalence not in (None, "estimate"):
            decider.site = given_prevalence(settings.prevalence, self._own, task, classes, positive)
        return decider

    def at_estimate(self, probabilities: np.ndarray) -> Self:
        return replace(self, site=estimate_prevalence(probabilities, self._own, self.task, self.classes))

    @property
    def _own(self) -> np.ndarray:
        return np.array(self.calibration.prevalence)

    def _samples(self, name: str) -> tuple[ScoreSample, ScoreSample]:
        """The held-out cases that a class's operating point is about, and then the others."""
        calibration, place = self.calibration, self.classes.index(name)
        present, absent = calibration.present[place], calibration.absent[place]
        return (present, absent) if calibration.operating_points[name].score == "sensitivity" else (absent, present)

    def _threshold(self, name: str) -> float:
        """The strictest threshold that reaches the rate, eased halfway to the next held-out case of the other kind."""
        point, (own, others) = self.calibration.operating_points[name], self._samples(name)
        cut = own.cut(point.rate)
        cut = (cut + max((-value for value in others.values if -value < cut), default=cut)) / 2
        return float(expit(cut) if point.score == "sensitivity" else expit(-cut + 1e-9))  # a tie stays negative

    @property
    def rule(self) -> DecisionRule:
        rule = deepcopy(self.calibration.rule)
        if self.site is not None:
            rule.weights = (np.sqrt(self.site / self._own) * rule.weights).tolist()
        for name in self.calibration.operating_points:
            rule.thresholds[self.classes.index(name)] = self._threshold(name)
        return rule

    def reported(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities if self.site is None else self.task.moved(probabilities, self._own, self.site)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return self.task.decide(probabilities, self.rule)

    def flags(self, probabilities: np.ndarray) -> Flags:
        return self.task.flags(probabilities, self.rule, self.calibration.levels, self.calibration.doubt_limit)

    def table(self, cases: pd.DataFrame, probabilities: np.ndarray) -> pd.DataFrame:
        """The first columns of predictions.csv."""
        names = np.array(self.classes, object)
        predictions = [self.task.label_of(names[row]) for row in self.decide(probabilities)]
        table = pd.DataFrame({"image": cases["image"], "prediction": predictions})
        table = table.join(pd.DataFrame(self.reported(probabilities), cases.index, [f"p_{name}" for name in names]))
        return table.assign(patient=cases["patient"], label=cases["label"])

    def flagged_table(self, cases: pd.DataFrame, probabilities: np.ndarray, unlike: np.ndarray | bool) -> pd.DataFrame:
        """All its columns. `unlike` marks the cases that are unlike training."""
        names, table = np.array(self.classes, object), self.table(cases, probabilities)
        possible, doubt, uncertain = self.flags(probabilities)
        table["possible"] = ["|".join(names[row]) for row in possible]
        table["doubt"] = doubt
        table["uncertain"] = uncertain
        table["unlike_training"] = unlike
        return table.assign(review=table["uncertain"] | table["unlike_training"])

    def labels_needed(self) -> dict[str, int]:
        """For each class that is never ruled out, how many more held-out patients with it that would take."""
        if not self.calibration.present:
            return {}
        needed = patients_needed(self.calibration.coverage)
        counts = zip(self.classes, self.calibration.present, strict=True)
        return {name: needed - sample.patients for name, sample in counts if sample.patients < needed}

    def cautions(self) -> list[str]:
        notes = []
        for name, point in self.calibration.operating_points.items():
            have, needed = self._samples(name)[0].patients, patients_needed(point.rate)
            if have < needed:
                notes.append(
                    f"The {point.score} of {name} was set on {have} held-out patients, and {point.rate:g} takes "
                    f"{needed}. Its threshold assumes that their log-odds are normally distributed."
                )
        return notes
