from math import log

import torch
from ignite.engine import Events
from pytest import approx
from torch import nn

from monai_dtsc import DTSCPlusHandler, SupervisedHandler
from tests.making import batches, small_network, trainer_for
from tests.methods.by_hand import logits, terms


def test_the_student_learns_the_mean_opinion_and_centred_places():
    def prepare(method):  # both colleagues say (1/2, 1/2), and the teacher says what the student does
        for name in method.names:
            nn.init.zeros_(method.others[name][1].weight)

    found = terms(
        DTSCPlusHandler, logits([0.5, 0.5]), [0], logits([0.8, 0.2], [0.2, 0.8]), 2, warm_up=0, prepare=prepare
    )
    opinion = 3 * (0.6 * log(0.6 / 0.8) + 0.4 * log(0.4 / 0.2))
    assert found == approx({"supervised": log(2), "opinion": opinion, "al_c": 0, "rl_c": 0}, abs=1e-6)


def test_places_are_measured_from_the_teachers_centre():
    def prepare(method):  # the teacher swaps the two features, which puts each row opposite its own place
        method.teacher.network[0].register_forward_hook(lambda module, inputs, rows: rows.flip(1))

    found = terms(DTSCPlusHandler, logits([0.5, 0.5]), [0], logits([0.8, 0.2], [0.2, 0.8]), warm_up=0, prepare=prepare)
    assert found["al_c"] == approx(0.5 * 4)


def test_the_warm_up_is_the_baseline_and_the_colleagues_then_stay_as_they_are():
    def history(method, of):
        trainer, states = trainer_for(small_network(), batches(2, 4, 0), [method], epochs=3), []
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: states.append(nn.utils.parameters_to_vector(of(trainer).parameters()))
        )
        trainer.run()
        return states

    methods = (DTSCPlusHandler(batches(2, 6, 1), seed=0), SupervisedHandler(seed=0))
    plus, plain = (history(method, lambda trainer: trainer.network) for method in methods)
    assert list(map(torch.equal, plus, plain)) == [True] * 3 + [False] * 3
    method = DTSCPlusHandler(batches(2, 6, 1))
    colleague = history(method, lambda _: method.others["colleague1"])
    assert list(map(torch.equal, colleague, colleague[1:])) == [False] * 2 + [True] * 3
