"""A model's calibration, which is fitted on held-out predictions and kept beside the weights."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from pydantic import BaseModel
from scipy.optimize import minimize
from scipy.special import expit, logit
from torch import Tensor

from monai_dtsc.metrics.calibration import ScoreSample
from monai_dtsc.tasks import DecisionRule, Task

MIN_PATIENTS = 15  # to fit a temperature on
OFFSET_SPREAD, LOG_TEMPERATURE_SPREAD = 2.0, 1.0  # of normal priors, which steady a fit on few cases
DOUBT_LIMIT, MAX_REVIEWED = 0.2, 0.5


class OperatingPoint(BaseModel):
    """The sensitivity or the specificity to reach for a class."""

    score: Literal["sensitivity", "specificity"]
    rate: float


class Calibration(BaseModel):
    """What calibration.json holds. The lists follow the classes."""

    fitted: bool  # whether there were enough held-out patients for a temperature
    temperature: list[float]
    offsets: list[float]  # the calibrated logits are logits / temperature + offsets
    prevalence: list[float] | None  # at which the probabilities hold
    coverage: float
    levels: list[float]  # a class is ruled out below this probability
    rule: DecisionRule  # before any operating point
    doubt_limit: float | None  # without one, a case is uncertain if another class cannot be ruled out
    present: list[ScoreSample] = []  # the held-out log-odds for each class, of the cases that have it
    absent: list[ScoreSample] = []  # the log-odds against it, of the cases that do not
    operating_points: dict[str, OperatingPoint] = {}

    @classmethod
    def none(cls, task: Task, classes: int) -> Self:
        """For probabilities that are taken as they come."""
        zeros = [0.0] * classes
        rule = task.plain_rule(classes)
        return cls(
            fitted=False,
            temperature=[1.0] * classes,
            offsets=zeros,
            prevalence=None,
            coverage=1,
            levels=zeros,
            rule=rule,
            doubt_limit=None,
        )

    def apply(self, logits: Tensor) -> Tensor:
        return logits.double() / torch.tensor(self.temperature).double() + torch.tensor(self.offsets).double()

    def after(self, scale: Tensor, shift: Tensor) -> Self:
        """The same calibration, for a network whose logits must first become scale * logits + shift."""
        offsets = shift.double().numpy() / self.temperature + self.offsets
        temperature = self.temperature / scale.double().numpy()
        return self.model_copy(update={"temperature": temperature.tolist(), "offsets": offsets.tolist()})


@dataclass
class HeldOut:
    """The logits of labelled cases, from networks that neither trained on them nor were chosen on them."""

    logits: Tensor
    marks: np.ndarray
    patients: np.ndarray


@dataclass
class Scaling:
    """A temperature, and an offset for each class."""

    temperature: float
    offsets: np.ndarray
    fitted: bool

    def __call__(self, logits: Tensor) -> Tensor:
        return logits.double() / self.temperature + torch.from_numpy(self.offsets)


def fit_scaling(task: Task, held_out: HeldOut, prevalence: np.ndarray, drawn: np.ndarray) -> Scaling:
    """Bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, ICML 2020), to the `prevalence`.

    The fit starts from Bayes' rule for a network that saw the classes in the `drawn` shares, and stays there for a
    class, or a data set, with too few held-out patients.
    """
    wanted, learned = (torch.from_numpy(task.logits_for(shares)) for shares in (prevalence, drawn))
    if len(set(held_out.patients)) < MIN_PATIENTS:
        return Scaling(1.0, (wanted - learned).numpy(), fitted=False)
    movable = torch.tensor([len(set(held_out.patients[mark == 1])) > 1 for mark in held_out.marks.T])
    evidence, marks = held_out.logits.double() - learned, torch.tensor(held_out.marks)
    weights = torch.from_numpy(task.case_weights(held_out.marks, prevalence))

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        unknowns = torch.tensor(values, requires_grad=True)
        log_temperature, corrections = unknowns[0], unknowns[1:]
        with torch.enable_grad():
            logits = evidence / log_temperature.exp() + wanted + movable * corrections
            loss = weights @ task.case_losses(logits, marks)
            loss += ((corrections / OFFSET_SPREAD).square().sum() + (log_temperature / LOG_TEMPERATURE_SPREAD) ** 2) / 2
        return loss.item(), torch.autograd.grad(loss, unknowns)[0].numpy()

    best = minimize(loss_and_gradient, np.zeros(1 + len(prevalence)), jac=True, method="L-BFGS-B").x
    temperature = math.exp(best[0])
    return Scaling(temperature, (wanted - learned / temperature).numpy() + best[1:], fitted=True)


def fit_calibration(
    task: Task, held_out: HeldOut, scaling: Scaling, prevalence: np.ndarray, site: np.ndarray, coverage: float
) -> Calibration:
    """`scaling` gives probabilities at the data's `prevalence`. The model will give them at that of the `site`."""
    offsets = scaling.offsets + task.logits_for(site) - task.logits_for(prevalence)
    probabilities = task.probabilities(Scaling(scaling.temperature, offsets, scaling.fitted)(held_out.logits)).numpy()
    columns = list(zip(logit(probabilities.clip(1e-15, 1 - 1e-15)).T, held_out.marks.T, strict=True))
    present = [ScoreSample.of(odds[mark == 1], held_out.patients[mark == 1]) for odds, mark in columns]
    absent = [ScoreSample.of(-odds[mark == 0], held_out.patients[mark == 0]) for odds, mark in columns]
    rule, doubt_limit = task.default_rule(site, probabilities, held_out.marks), None
    if scaling.fitted:
        doubts = task.doubt(probabilities, task.decide(probabilities, rule), rule)
        doubt_limit = max(DOUBT_LIMIT, float(np.quantile(doubts, 1 - MAX_REVIEWED)))
    return Calibration(
        fitted=scaling.fitted,
        temperature=[scaling.temperature] * len(offsets),
        offsets=offsets.tolist(),
        prevalence=site.tolist(),
        coverage=coverage,
        levels=[float(expit(sample.conformal_cut(coverage))) for sample in present],
        rule=rule,
        doubt_limit=doubt_limit,
        present=present,
        absent=absent,
    )
