"""What the base handler does for every method: its task, its companions and its count of rows."""

import pytest
from ignite.engine import Events

from monai_dtsc.handlers.safeguard import SafeguardHandler
from monai_dtsc.methods import METHODS, CoMatchHandler, MeanTeacherHandler, create_method
from monai_dtsc.networks import AutocastInferer
from monai_dtsc.tasks import MultiClass, MultiLabel
from tests.making import batches, refused, small_network, trainer_for


def four_steps(method, **options):
    trainer_for(small_network(), batches(2, 4, 0), [method], **options).run()
    return method


@pytest.mark.parametrize(
    ("name", "arguments", "steps_with_unlabeled"),
    [
        ("supervised", {}, 0),
        ("unimatch", {}, 4),
        ("dtsc_plus", {"warm_up": 0.5}, 2),
        ("acpl", {"warm_up": 0.75, "neighbors": 2}, 1),
        *((name, {"warm_up": 0.25}, 3) for name in ("src_mt", "rac_mt", "crckd", "semicvt")),
    ],
)
def test_only_rows_that_the_student_trains_on_are_counted(name, arguments, steps_with_unlabeled):
    assert four_steps(METHODS[name](batches(2, 6, 1), **arguments)).rows_trained == 4 * 4 + 6 * steps_with_unlabeled


def test_the_count_of_rows_is_resumed():
    state, resumed = four_steps(MeanTeacherHandler(batches(2, 6, 1))).state_dict(), MeanTeacherHandler([])
    resumed.load_state_dict(state)
    assert resumed.rows_trained == 40


def test_a_companion_adds_its_terms_and_its_networks_come_first():
    method = MeanTeacherHandler(batches(2, 6, 1))
    method.add_companion("safeguard", SafeguardHandler())
    four_steps(method)
    assert list(method.terms) == ["supervised", "consistency", "labels_alone"]
    assert list(method.candidates()) == ["labels alone, averaged", "labels alone", "teacher"]
    assert "safeguard" in method.state_dict()["parts"]


def test_a_method_refuses_a_task_that_it_does_not_declare():
    class Mine(MeanTeacherHandler):
        takes_findings = False

    assert Mine.tasks == CoMatchHandler.tasks == (MultiClass,)
    with refused("Mine", "multi-label"):
        Mine([], multi_label=True)
    with refused("CoMatchHandler", "multi-label"):
        create_method("comatch", {}, unlabeled_loader=[], task=MultiLabel())
    assert create_method("vat", {}, unlabeled_loader=[], task=MultiLabel()).multi_label


def test_an_attached_inferer_knows_of_each_step_before_any_pass():
    events = []

    class Watched(AutocastInferer):
        def next_step(self):
            events.append("step")

        def finish(self):
            events.append("finish")

    trainer = trainer_for(small_network(), batches(1, 4, 0), [], inferer=Watched(False))
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: events.append("pass"))
    trainer.inferer.attach(trainer)
    trainer.inferer.attach(trainer)
    trainer.run()
    assert events == ["step", "pass", "step", "pass", "finish"]
