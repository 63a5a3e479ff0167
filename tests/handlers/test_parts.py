import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents
from monai.handlers import CheckpointLoader
from pytest import approx

from monai_dtsc import DTSCHandler
from monai_dtsc.handlers import CosineScheduleHandler, EMATeacherHandler, MemoryBankHandler, ReferencePoolHandler
from monai_dtsc.handlers.queues import QueueHandler
from tests.making import batches, small_network, trainer_for


def test_queue_holds_the_latest_rows_as_it_fills_and_wraps():
    queue, pushed = QueueHandler(5), 0
    for count in (2, 2, 3, 1, 12, 4):
        rows = torch.arange(pushed, pushed + count)[:, None] + 1.0
        queue.add(rows)
        assert queue.read(rows)[1].sum() == min(pushed, 5)
        queue.commit()
        pushed += count
        slots, filled = queue.read(rows)
        assert sorted(slots[filled, 0].tolist()) == list(range(max(0, pushed - 5) + 1, pushed + 1))


def test_pool_mixes_unit_features_and_bank_keeps_unit_keys():
    pool, bank, row = ReferencePoolHandler(1), MemoryBankHandler(1), torch.tensor([[3.0, 4.0]])
    pool.add_views(row, torch.tensor([[2.0, 0.0]]))
    bank.add(row)
    pool.commit()
    bank.commit()
    assert pool.read(row)[0][0].tolist() == approx([0.8, 0.4])
    assert bank.read(row)[0][0].tolist() == approx([0.6, 0.8])


def test_pool_fed_by_epoch_is_empty_for_the_first_one():
    method = DTSCHandler(batches(2, 4, 1), scatter_fraction=0, parts={"pool": ReferencePoolHandler(feed="epoch")})
    trainer, used = trainer_for(small_network(), batches(3, 4, 0), [method]), []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: used.append(bool(method.terms["rl_c"])))
    trainer.run()
    assert used == [False] * 3 + [True] * 3


def test_teacher_averages_weights_and_statistics_once_an_optimizer_step():
    network, teacher = small_network(), EMATeacherHandler(0.75)
    before = {key: value.clone() for key, value in network.state_dict().items()}
    trainer_for(network, batches(2, 4, 0), [teacher], epochs=1, accumulation_steps=2).run()
    teacher.network(torch.randn(4, 1, 8, 8))  # its own passes leave the statistics alone
    for key in ("0.weight", "1.running_mean", "1.running_var"):
        torch.testing.assert_close(
            teacher.network.state_dict()[key], 0.75 * before[key] + 0.25 * network.state_dict()[key]
        )


def test_teacher_starts_from_a_loaded_checkpoint(tmp_path):
    network, stored, teacher = small_network(0), small_network(1), EMATeacherHandler(1.0)
    torch.save({"net": stored.state_dict()}, tmp_path / "start.pt")
    trainer_for(
        network, batches(1, 4, 0), [teacher, CheckpointLoader(str(tmp_path / "start.pt"), {"net": network})]
    ).run()
    assert torch.equal(teacher.network[0].weight, stored[0].weight)


def test_no_teacher_gets_a_gradient_or_a_hook_and_only_the_active_one_runs():
    network, method, ran = small_network(), DTSCHandler(batches(2, 4, 1), scatter_fraction=0.5), []
    trainer = trainer_for(network, batches(2, 4, 0), [method])

    @trainer.on(Events.ITERATION_STARTED(once=1))
    def watch():
        for name in ("teacher", "scatter_teacher"):
            getattr(method, name).network.register_forward_pre_hook(lambda *_, name=name: ran.append(name))

    @trainer.on(IterationEvents.BACKWARD_COMPLETED)
    def inspect():
        for module in (*method.teacher.pieces.values(), *method.scatter_teacher.pieces.values()):
            assert all(p.grad is None and not p.requires_grad for p in module.parameters())
            assert not any(layer._forward_hooks for layer in module.modules())

    trainer.run()
    assert ran == ["scatter_teacher"] * 2 + ["teacher"] * 2
    assert not network[-1]._forward_hooks
    assert not (method.scatter_teacher.pieces or method.heads.pieces or method.bank.pieces)


def test_cosine_schedule_rises_and_falls():
    trainer, rates = trainer_for(small_network(), batches(2, 4, 0), [CosineScheduleHandler(0.5)]), []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: rates.append(trainer.optimizer.param_groups[0]["lr"]))
    trainer.run()
    assert rates == pytest.approx([0.005, 0.0085355, 0.005, 0.0014645], rel=1e-4)
