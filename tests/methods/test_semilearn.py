"""The same loss as semilearn's, on the same inputs. docs/compared.md explains where the methods differ."""

import os
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import usb
from monai_dtsc.methods import METHODS, MixMatchHandler
from tests.methods.by_hand import run

pytestmark = pytest.mark.skipif(
    not find_spec("semilearn") and not os.environ.get("REQUIRE_SEMILEARN"),  # which .ci/run sets
    reason="pip install --no-deps semilearn==0.3.2",
)
GENERATOR = torch.Generator().manual_seed(0)
LABELED, UNLABELED, LABELS = *(3 * torch.randn(8, 1, 2, 2, generator=GENERATOR) for _ in "xu"), [0, 1, 2, 1] * 2


def strong(images):
    return images / 2 + 1


def linear(classes=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(4, classes))


def ours(kind, steps=1, **arguments):
    kind = METHODS.get(kind, kind)
    return run(kind, LABELED, LABELS, UNLABELED, steps, network=linear(), **arguments)


def theirs(name, **arguments):
    method = usb.algorithm(name, usb.Network(*linear()), num_train_iter=1, **arguments)
    method.it = method.epoch = 1  # past any ramp
    return method


def agree(our, their, *views):
    assert all(term != 0 for term in our.terms.values())
    loss = their.train_step(LABELED, torch.tensor(LABELS), *views)[0]["loss"]
    assert sum(our.terms.values()).item() == pytest.approx(loss.item(), rel=1e-4)


def test_pseudo_label():
    agree(ours("pseudo_label", threshold=0.7, ramp=0), theirs("pseudolabel", p_cutoff=0.7), UNLABELED)


def test_fixmatch():
    agree(
        ours("fixmatch", threshold=0.7, strong=strong), theirs("fixmatch", p_cutoff=0.7), UNLABELED, strong(UNLABELED)
    )


def test_freematch():
    their = theirs("freematch", ema_p=0.5, ent_loss_ratio=0.1)
    for steps in (1, 2, 3):
        agree(
            ours("freematch", steps, momentum=0.5, fairness_weight=0.1, strong=strong),
            their,
            UNLABELED,
            strong(UNLABELED),
        )


def test_mixmatch():
    partner = torch.randperm(24, generator=GENERATOR)

    class Fixed(MixMatchHandler):
        def draw(self, step, rows):
            return 0.7, partner

    their = theirs("mixmatch", mixup_alpha=0.75, mixup_manifold=False, ulb_loss_ratio=7.5)
    with patch("numpy.random.beta", return_value=0.3), patch("torch.randperm", return_value=partner):
        agree(ours(Fixed, ramp=0), their, UNLABELED, UNLABELED)


def test_comatch():
    sizes = {"batch_size": 8, "uratio": 1, "queue_batch": 1, "proj_size": 64, "da_len": 32}
    their = theirs(
        "comatch", **sizes, T=0.2, p_cutoff=0.7, contrast_p_cutoff=0.8, smoothing_alpha=0.9, contrast_loss_ratio=1
    )

    def same_head(method):
        method.heads["projector"].load_state_dict(their.model.mlp_proj.state_dict())

    for their.it in (1, 2):  # before the memory is full, and after
        our = ours("comatch", their.it, threshold=0.7, memory_batches=1, strong=strong, prepare=same_head)
        agree(our, their, UNLABELED, strong(UNLABELED), strong(UNLABELED))


def test_mean_teacher_but_that_ours_also_takes_the_labelled_rows():
    their, weight = theirs("meanteacher", ulb_loss_ratio=50), linear()[1].weight.detach()
    live = their.model.head.weight
    their.ema = SimpleNamespace(
        apply_shadow=lambda: setattr(live, "data", weight / 2), restore=lambda: setattr(live, "data", weight)
    )
    our = ours("mean_teacher", ramp=0, prepare=lambda method: method.teacher.network[1].weight.div_(2))
    halves = [their.train_step(LABELED, torch.tensor(LABELS), rows, rows)[0]["loss"] for rows in (LABELED, UNLABELED)]
    assert our.terms["consistency"] > 0.1
    assert sum(our.terms.values()).item() == pytest.approx(sum(halves).item() / 2, rel=1e-4)


def test_vat_on_the_same_adversarial_change_and_all_rows():
    class Fixed(METHODS["vat"]):
        def adversarial_change(self, step, clean):
            return 6 * direction

    rows = torch.cat([LABELED, UNLABELED])
    direction = F.normalize(torch.randn(16, 4, generator=GENERATOR)).view_as(rows)
    our, their = ours(Fixed, ramp=0).terms, theirs("vat", vat_eps=6, ent_loss_ratio=0.06, vat_embed=False)
    said = their.model(rows)["logits"]
    with patch.object(their, "_l2_normalize", lambda _: direction), patch.object(torch.Tensor, "cuda", lambda x, _: x):
        assert our["adversarial"].item() == pytest.approx(their.vat_loss(their.model, rows, said).item(), rel=1e-4)
    assert our["entropy"].item() == pytest.approx(0.06 * their.entropy_loss(said[8:]).item(), rel=1e-4)
