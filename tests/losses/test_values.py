"""Each loss against a value worked out by hand."""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.integrate import quad

from monai_dtsc.losses import (
    AbsoluteLocationLoss,
    NoTeacherLoss,
    RelativeLocationLoss,
    SampleScatterLoss,
    consistency,
)
from monai_dtsc.losses.noteacher import pair_weights
from monai_dtsc.tasks import MultiClass, MultiLabel

STUDENT, TEACHER = torch.tensor([[3.0, 4.0], [0.0, 2.0]]), torch.tensor([[5.0, 0.0], [0.0, 7.0]])


def choices(*rows):
    return torch.tensor(rows).clamp(min=1e-30).log()[:, None]


def test_absolute_location_is_the_squared_distance_of_unit_features():
    assert AbsoluteLocationLoss()(STUDENT, TEACHER) == approx((0.4**2 + 0.8**2 + 0) / 2)


def test_relative_location_sums_over_the_filled_references():
    references, filled = torch.tensor([[1.0, 0.0], [0.5, 0.5], [9.0, 9.0]]), torch.tensor([True, True, False])
    assert RelativeLocationLoss()(STUDENT, TEACHER, references, filled) == approx((0.4**2 + 0.2**2) / 2)
    assert RelativeLocationLoss("mean")(STUDENT, TEACHER, references, filled) == approx(0.05)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, math.log(1 + math.exp(-2))),
        ({"reduction": "sum"}, 2 * math.log(1 + math.exp(-2))),
        ({"include_positive": False}, -2),
    ],
)
def test_scatter_loss_is_infonce_over_the_filled_slots(options, expected):
    rows, bank = torch.tensor([[2.0, 0.0]] * 2), torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    loss = SampleScatterLoss(0.5, **options)
    assert loss(rows, rows, bank, torch.tensor([True, False])) == approx(expected)
    assert loss(rows, rows, bank, torch.tensor([False, False])) == 0


def test_no_loss_sends_a_gradient_to_its_teacher():
    student, teacher, stored = (torch.randn(2, 2, requires_grad=True) for _ in range(3))
    losses = AbsoluteLocationLoss()(student, teacher) + RelativeLocationLoss()(student, teacher, stored)
    (losses + SampleScatterLoss()(student, teacher, stored)).backward()
    assert student.grad.any() and teacher.grad is None and stored.grad is None


def test_supervised_losses_skip_unknown_findings():
    logits = torch.tensor([[math.log(3), 0.0, 50.0]])
    assert MultiLabel()(logits, torch.tensor([[1, 0, -1]])) == approx((math.log(4 / 3) + math.log(2)) / 2)
    assert MultiClass()(logits[:, :2], torch.tensor([1])) == approx(math.log(4))


def test_prediction_losses():
    rows = choices([0.96, 0.04], [0.6, 0.4])
    assert consistency.pseudo_label_loss(rows, rows, 0.95) == approx(-math.log(0.96) / 2, rel=1e-5)
    assert consistency.squared_error(choices([0.5, 0.5]), choices([1.0, 0.0])) == approx(0.25)
    assert consistency.jensen_shannon(choices([1.0, 0.0]), choices([0.0, 1.0])) == approx(math.log(2))
    assert consistency.kl_divergence(choices([0.5, 0.5]), choices([0.25, 0.75])) == approx(math.log(4 / 3) / 2)


def test_multi_task_kl_is_the_mean_of_each_findings_own():
    first, second = (MultiLabel().choices(torch.tensor([logits])) for logits in ([0.0, 1.0], [math.log(3), 1.0]))
    assert consistency.kl_divergence(first, second) == approx(math.log(4 / 3) / 4)


def test_noteacher_weights_match_equations_19_to_22():
    one, two, label = 0.3, 0.2, 0.05
    below = 2 * (one * two + two * label + one * label)
    assert pair_weights([one, two, label]) == approx({(0, 2): two / below, (1, 2): one / below, (0, 1): label / below})
    assert pair_weights([one, two]) == approx({(0, 1): 1 / (2 * (one + two))})


def test_noteacher_treats_an_unknown_finding_as_unlabelled():
    outputs = [torch.tensor([[0.5, 0.9]]), torch.tensor([[0.8, 0.5]])]
    terms = NoTeacherLoss()(outputs, torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 0.0]]))
    assert terms["supervised"] == approx(2 / 3 * (0.25 + 0.04))
    assert terms["agreement"] == approx(2 / 3 * 0.09 + 0.16)


@pytest.mark.parametrize("variances", [(0.3, 0.2), (0.3, 0.2, 0.5)])
@pytest.mark.parametrize("labeled", [True, False])
def test_noteacher_ga_is_the_integrated_graphical_model_up_to_a_constant(variances, labeled):
    gamma, every = np.array([0.1, 0.5, 0.8]), [*variances, 0.1]

    def density(observed):
        def joint(consensus, values):
            return math.exp(-sum((consensus - f) ** 2 / (2 * v) for f, v in zip(values, every, strict=True)))

        return math.prod(quad(joint, -8, 8, (values,))[0] for values in np.transpose(observed))

    gaps = []
    for outputs in np.random.default_rng(0).dirichlet(np.ones(3), (5, len(variances))):
        each = np.array([density([*outputs, label]) for label in np.eye(3)])
        likelihood = gamma[0] * each[0] if labeled else (1 - gamma) @ each
        tensors = list(torch.tensor(outputs[:, None]).float())
        terms = NoTeacherLoss(variances, 0.1)(
            tensors, torch.eye(3)[:1], torch.full((1, 3), 1.0 * labeled), torch.tensor(gamma)
        )
        gaps.append(float(sum(terms.values())) + math.log(likelihood))
    assert np.ptp(gaps) < 1e-5
