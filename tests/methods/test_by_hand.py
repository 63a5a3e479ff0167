from math import e, exp, log, sqrt

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn, tensor
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

import monai_dtsc as dtsc
from monai_dtsc.apps.spreading import spread
from monai_dtsc.handlers.clock import run_decay
from monai_dtsc.losses.consistency import sharpened_mean
from monai_dtsc.methods import METHODS, acpl, augseg, comatch, crckd, esl, freematch, rac_mt, semicvt, src_mt, sscl
from monai_dtsc.networks import Output
from monai_dtsc.tasks import MultiLabel
from tests.making import batches, refused, small_network, trainer_for
from tests.methods.by_hand import logits, mirror, run, terms

EVEN, SURE_AND_UNSURE = logits([0.5, 0.5]), logits([0.96, 0.04], [0.6, 0.4])
UNIFORM = {"strong": torch.zeros_like}


def test_fixmatch_counts_the_confident_row_and_averages_over_both():
    assert terms(dtsc.FixMatchHandler, EVEN, [0], SURE_AND_UNSURE, **UNIFORM) == approx(
        {"supervised": log(2), "pseudo_label": log(2) / 2}
    )


def test_unimatch_with_three_equal_outputs_is_half_of_fixmatch():
    found = terms(dtsc.UniMatchHandler, EVEN, [0], SURE_AND_UNSURE, strong=lambda case: case, dropout=0)
    assert sum(found.values()) == approx((log(2) - log(0.96) / 2) / 2)
    assert terms(dtsc.UniMatchHandler, EVEN, [0], SURE_AND_UNSURE, **UNIFORM)["strong_views"] == approx(log(2) / 8)


def test_unimatch_refuses_a_feature_layer_that_does_not_give_the_logits():
    with refused("UniMatchHandler", "feature_layer"):
        trainer_for(
            small_network(), batches(1, 2, 0), [dtsc.UniMatchHandler(batches(1, 2, 1), feature_layer="4")]
        ).run()


def test_freematch_thresholds_and_terms():
    assert freematch.class_thresholds(tensor(0.9), tensor([0.6, 0.3, 0.1])).tolist() == approx([0.9, 0.45, 0.15])
    # τ = 0.72 and p̃ = (0.62, 0.38): the thresholds are 0.72 and 0.441, so the second row alone is left out.
    rows = logits([0.9, 0.1], [0.61, 0.39], [0.35, 0.65])
    found = terms(dtsc.FreeMatchHandler, EVEN, [0], rows, strong=lambda case: case, momentum=0, fairness_weight=1)
    assert found["pseudo_label"] == approx(-(log(0.9) + log(0.65)) / 3)
    # p̃ / h̃ = (0.93, 1.14), and the kept rows' p̄ / h̄ = (1.25, 0.75).
    assert found["fairness"] == approx((0.93 * log(0.625) + 1.14 * log(0.375)) / 2.07)
    assert freematch.fairness_loss(torch.ones(2, 1, 2) / 2, torch.zeros(2, 1, 1), *torch.ones(2, 1, 2)) == 0


def test_mixmatch_mixes_sharpened_guesses_with_labels():
    assert sharpened_mean(tensor([[0.7, 0.3], [0.5, 0.5]]).log(), 0.5).exp().tolist() == approx([9 / 13, 4 / 13])

    class Fixed(dtsc.MixMatchHandler):
        def draw(self, step, rows):
            assert super().draw(step, rows)[0] >= 0.5
            return 0.5, tensor([1, 0, 2])

    found = terms(Fixed, logits([0.4, 0.6]), [1], logits([0.6, 0.4]), ramp=0, weight=1)
    # The first two rows now predict (1/2, 1/2) with the target (9/26, 17/26). The third is not mixed.
    assert found == approx({"supervised": log(2), "consistency": ((4 / 26) ** 2 + (9 / 13 - 0.6) ** 2) / 2})


def test_unknown_findings_take_the_guess():
    mixed = MultiLabel().known_or(tensor([[1.0, -1.0]]), tensor([[[0.9, 0.1], [0.75, 0.25]]]))
    assert mixed.tolist() == [[[0, 1], [0.75, 0.25]]]


def test_comatch_aligns_smooths_and_contrasts():
    assert comatch.graph_loss(*[torch.eye(2)] * 3, 0.8, 0.2) == approx(log(1 + exp(-5)), rel=1e-4)

    def alike(method):  # every key is the same, so the memory gives its mean label
        nn.init.zeros_(method.heads["projector"][2].weight)

    options = {"threshold": 0.7, "memory_batches": 1, "prepare": alike, "strong": lambda case: case}
    rows = logits([0.9, 0.1], [0.6, 0.4])  # their mean is (3/4, 1/4), so they align to (3/4, 1/4) and (1/3, 2/3)
    first, second = (terms(dtsc.CoMatchHandler, EVEN, [0], rows, steps, **options) for steps in (1, 2))
    assert first["pseudo_label"] == approx(-(0.75 * log(0.9) + 0.25 * log(0.1)) / 2)
    smoothed = 0.9 * 0.75 + 0.1 * (1 + 0.75 + 1 / 3) / 3
    assert second["pseudo_label"] == approx(-(smoothed * log(0.9) + (1 - smoothed) * log(0.1)) / 2)
    assert first["graph"] == approx(log(2))


def test_simple_pairs_two_certain_guesses():
    found = terms(dtsc.SimPLEHandler, EVEN, [0], logits([1.0, 0], [1.0, 0]), strong_views=1, **UNIFORM)
    assert found == approx({"supervised": log(2), "consistency": 7.5 / 4, "pairs": 7.5 * (2 - sqrt(2))})


def soften_teacher(method):
    nn.init.zeros_(method.teacher.network[1].weight)


def test_src_mt_relations_and_class_weights():
    assert src_mt.relation_loss(7 * torch.eye(2), tensor([[1.0, 0], [1, 0]])) == approx(2 - sqrt(2))
    rows, options = logits([0.9, 0.1]), {"ramp": 0, "prepare": soften_teacher}
    assert terms(dtsc.SRCMTHandler, rows, [0], EVEN, **options).keys() == {"supervised"}
    # The shares are the mean of (1/2, 1/2) and (1, 0). One of two rows is off by 0.4 in each class.
    found = terms(dtsc.SRCMTHandler, rows, [0], EVEN, warm_up=0, **options)
    assert found["consistency"] == approx((0.16 / 0.75 + 0.16 / 0.25) / 2)


def test_crckd_costs_ln_2_a_row_at_even_odds():
    same = tensor([[1.0, 0, 0]])
    assert crckd.distillation_loss(torch.zeros(1, 3), same, 1 - same, 4096) == approx(4097 * log(2))

    def alike(method):
        soften_teacher(method)
        for name in ("student", "teacher"):
            nn.init.zeros_(method.heads[name].weight)
            nn.init.ones_(method.heads[name].bias)

    options = {"ramp": 0, "warm_up": 0, "prepare": alike, "temperature": 1, "negatives": 2}
    rows = logits([0.9, 0.1], [0.5, 0.5])
    first, second = (terms(dtsc.CRCKDHandler, rows, [0, 1], EVEN, steps, **options) for steps in (1, 2))
    assert first == approx(
        {"supervised": -log(0.45) / 2, "distillation": 0, "consistency": log(5 / 3) / 3, "relation": 0}
    )
    odds = exp(1 - 1 / 256) / 2
    assert second["distillation"] == approx(0.1 * 2 * (log(1 + 1 / odds) + 2 * log(1 + odds)))


def test_sscl_losses():
    found = terms(dtsc.SSCLHandler, EVEN, [0], logits([0.9, 0.1]))
    assert found["supervised"] == approx(2 * 0.5671, abs=1e-4)
    found = terms(dtsc.SSCLHandler, EVEN, [0], logits([0.9, 0.1]), warm_up=0)
    assert found["supervised"] == approx(0.5671 + (1 - 0.82**0.6) / 0.6, abs=1e-4)
    loss = sscl.graph_contrast(tensor([[0.9, 0.5, 0.7]]), tensor([[0.1, 0.5, 0.3]]), 0.4)
    assert loss == approx(2 - 0.9 * 2 / 3 + log(0.5) / 3)


def test_acpl_labels_the_cases_furthest_from_the_anchors():
    assert acpl.informative_mixup(tensor([0.25]), tensor([[1.0, 0]]), tensor([[0, 1.0]])).tolist() == [[0.25, 0.75]]
    cosines = tensor([1, 0.99, 0.5, 0.51, 0.02, 0])
    keys, guess = torch.stack([cosines, (1 - cosines**2).sqrt()], dim=1), tensor([[[1.0, 0]]] * 6)
    chosen, labels, anchors = acpl.choose(keys, guess, tensor([[1.0, 0]]), tensor([[[0, 1.0]]]), 1)
    assert chosen.tolist() == [4, 5] and anchors.tolist() == [True, True]
    assert labels.flatten().tolist() == approx([0.02, 0.98, 0, 1])


def test_acpl_weighs_added_cases_by_their_share_of_the_training_set():
    rows = logits([0.5, 0.5], [0.8, 0.2], [0.999, 0.001])  # the last is the least like the anchor, and takes its label
    found = terms(dtsc.ACPLHandler, EVEN, [1], rows, warm_up=0)
    assert found == approx({"supervised": log(2) / 2, "pseudo_label": -log(0.001) / 2})


def test_acpl_reads_only_the_cases_that_a_loader_can_draw():
    cases = list(torch.arange(4.0)[:, None])
    for sampler in (SubsetRandomSampler([1, 3]), WeightedRandomSampler([0, 1, 0, 2], 9)):
        pool = dtsc.ACPLHandler(DataLoader(cases, 2, sampler=sampler)).pool
        assert pool.batch(range(len(pool))).flatten().tolist() == [1, 3]
    assert len(dtsc.ACPLHandler(DataLoader(cases, 3, shuffle=True, drop_last=True)).pool) == 4
    for loader in (DataLoader(cases, batch_sampler=[[1, 3]]), DataLoader(cases, sampler=[1, 3]), iter(cases)):
        with refused("ACPLHandler", "loader"):
            dtsc.ACPLHandler(loader)


def test_rac_mt_contrast_is_quartered_by_half_the_weights():
    keys, labels = tensor([[1.0, 0], [1, 0], [0, 1], [1, 1]]), tensor([[1.0, 0], [1, 0], [0, 1], [0, 0]])
    for weight in (1, 0.5):
        loss = rac_mt.reliable_contrast(keys, labels, torch.full((4,), weight), labels.any(dim=1), 0.5)
        assert loss == approx(weight**2 * 2 / 3 * log(1 + e**-2))


def test_rac_mt_learns_to_rely_on_the_row_that_helps_the_labels():
    gradients = []

    def prepare(method):
        soften_teacher(method)
        method.heads["reliability"].register_forward_hook(
            lambda *call: (call[2].register_hook(gradients.append), None)[1]
        )
        nn.init.zeros_(method.heads["reliability"][2].weight)

    # Consistency pulls both rows to even. Only the second then moves toward the labelled class.
    found = terms(dtsc.RACMTHandler, EVEN, [0], logits([0.9, 0.1], [0.1, 0.9]), ramp=0, warm_up=0, prepare=prepare)
    assert found["consistency"] == approx(0.16 / 0.75 + 0.16 / 0.25)
    assert gradients[0][1] < 0 < gradients[0][0]


def test_augseg_weighs_each_source_by_its_area():
    assert augseg.reliability(tensor([[[0.5, 0.5]], [[1.0, 0]]]).log()).tolist() == approx([0, 1], abs=1e-6)

    class Fixed(dtsc.AugSegHandler):
        def boxes(self, step, view, guess):
            outer = tensor([[True, False], [True, True]])[:, None, None]
            return tensor([1, 0]), outer, tensor([[False, False], [True, False]])[:, None, None]

    method = run(Fixed, torch.zeros(1, 1, 1, 2), [1], SURE_AND_UNSURE, **UNIFORM)
    assert method.targets[:, 0].tolist() == [[0.5, 0], [0.5, 0.5]]
    assert method.terms["pseudo_label"] == approx(0.75 * log(2))


def test_semicvt_keeps_the_most_certain_rows():
    def twins(method):
        for network in (method.others["network2"], method.teacher.pieces["network2"]):
            network.load_state_dict(mirror(2).state_dict())

    found = terms(dtsc.SemiCVTHandler, EVEN, [0], SURE_AND_UNSURE, kept=0.5, warm_up=0, prepare=twins)
    assert found == approx(
        {"supervised": log(2) / 2, "supervised2": log(2) / 2, "pseudo_label": -log(0.96), "graph": 0}
    )
    # A single row is its own centre, and layer norm turns two features into (1, -1) or (-1, 1).
    opposite = (Output(torch.zeros(1, 2), tensor([row])) for row in ([9.0, 1], [1.0, 9]))
    assert semicvt.class_graph_loss(*opposite) == approx(8, rel=1e-4)


def test_esl_soft_labels_and_contrast():
    assert esl.soft_label(tensor([[0.04, 0.6, 0.36]]), 0.95)[0].tolist() == approx([0, 0.625, 0.375])
    found = terms(dtsc.ESLHandler, logits([0.3, 0.3, 0.4]), [0], logits([0.6, 0.36, 0.04]), strong=lambda case: case)
    assert found["soft_label"] == approx(-0.2 * (0.625 * log(0.6) + 0.375 * log(0.36)))
    own = tensor([[1.0, 0, 0]])
    assert esl.prototype_contrast(tensor([[2.0, 0, 0]]), own, 1 - own) == approx(log(1 + 255 / e**2))


def test_label_spreading_follows_the_graph_and_not_the_nearest_label():
    chain = np.array([0.0, 1, 2.1, 3.3, 4.6, 7.2, 7.3, 7.4, 50, 51, 52])[:, None]
    labels = np.array([0, -1, -1, -1, -1, 2, -1, -1, -1, -1, -1])
    said = spread(chain, labels, np.array([[3.9], [7.3], [51]]), 3, 3)
    assert said.flatten().tolist() == approx([1, 0, 0, 0, 0, 1, 1 / 3, 1 / 3, 1 / 3])


def test_running_averages_follow_the_length_of_the_run():
    assert [run_decay(0.999, steps) for steps in (200, 10**6)] == approx([0.9, 0.999])
    decays = [
        run(dtsc.MeanTeacherHandler, EVEN, [0], EVEN, 50, **given).teacher.decay for given in ({}, {"decay": 0.99})
    ]
    assert decays == approx([0.6, 0.99])


@pytest.mark.parametrize(
    ("name", "key", "value"), [("fixmatch", "threshold", 95), ("simple", "weak_views", 0), ("esl", "decay", -1)]
)
def test_a_value_out_of_range_is_refused_by_name(name, key, value):
    with refused(key, str(value)):
        METHODS[name]([], **{key: value})
