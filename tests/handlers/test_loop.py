"""A method in a loop that is not MONAI's trainer."""

import re

import pytest
import torch
from ignite.engine import Events, create_supervised_trainer
from torch import nn
from torch.utils.data import DataLoader

from monai_dtsc import DTSCHandler, TrainingLoop
from monai_dtsc.methods import METHODS
from tests.making import ROOT, batches, refused, small_network, trainer_for
from tests.methods.test_every_method import OPTIONS

LOADER = [(batch["image"], batch["label"]) for batch in batches(3, 4, 0)]
UNLABELED = [batch["image"] for batch in batches(2, 6, 1)]
LOSS = nn.CrossEntropyLoss()


def parts(name="dtsc", kind=torch.optim.Adam):
    network = small_network()
    network.insert(5, nn.Dropout(0.2))
    return METHODS[name](UNLABELED, seed=0, **OPTIONS.get(name, {})), network, kind(network.parameters(), 0.01)


def state_of(method, network):
    kept = method.state_dict()["parts"]
    kept.pop("loop", None)
    return [leaf for leaf in torch.utils._pytree.tree_leaves([network.state_dict(), kept]) if torch.is_tensor(leaf)]


def by_trainer(method, network, optimizer, **options):
    trainer_for(network, LOADER, [method], optimizer=optimizer, decollate=False, **options).run()
    return state_of(method, network)


def epoch(loop, optimizer, accumulate=1):
    for number, batch in enumerate(LOADER, 1):
        (loop.loss(loop.forward(batch), batch[1]) / accumulate).backward()
        if number % accumulate == 0 or number == len(LOADER):
            optimizer.step()
            optimizer.zero_grad()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "accumulate"), [*((name, 1) for name in METHODS), ("dtsc", 2), ("semicvt", 2)])
def test_a_plain_loop_reaches_the_trainers_weights(name, accumulate):
    method, network, optimizer = parts(name)
    loop = TrainingLoop(method, network, optimizer, LOSS, LOADER, 2, accumulation_steps=accumulate)
    for _ in range(2):
        epoch(loop, optimizer, accumulate)
    assert not network[-1]._forward_hooks
    assert_same(state_of(method, network), by_trainer(*parts(name), accumulation_steps=accumulate))


def documented(heading):
    page = (ROOT / "docs" / "loops.md").read_text().partition(f"## {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", page, re.S)[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("heading", ["A plain loop", "Ignite", "Lightning"])
def test_the_documented_loops_reach_the_trainers_weights(heading, tmp_path, monkeypatch):
    if heading == "Lightning":
        pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    states = []
    for by_hand in (True, False):
        network = small_network()
        optimizer = torch.optim.Adam(network.parameters(), 1e-3)
        if by_hand:
            names = {"network": network, "optimizer": optimizer, "loss_function": LOSS, "max_epochs": 2}
            exec(documented(heading), names | {"loader": DataLoader(LOADER, None), "unlabeled_loader": UNLABELED})
        else:
            trainer_for(network, DataLoader(LOADER, None), [DTSCHandler(UNLABELED)], optimizer=optimizer).run()
        states.append(network.state_dict())
    assert_same(*states)


def test_the_methods_state_resumes_a_loop_and_validation_changes_nothing():
    def begin():
        method, network, optimizer = pieces = parts()
        network[5].p = 0
        return pieces, TrainingLoop(method, network, optimizer, LOSS, LOADER, 2)

    (first, loop), (second, resumed) = begin(), begin()
    epoch(loop, first[2])
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, old.state_dict()))
    second[0].unlabeled_loader = UNLABELED[::-1]  # where the first one's has got to
    with torch.no_grad():
        images, labels = LOADER[0]
        expected = LOSS(first[1].eval()(images), labels)
        assert loop.loss(loop.forward((images, labels)), labels) == expected
    first[1].train()
    epoch(loop, first[2])
    epoch(resumed, second[2])
    assert_same(state_of(*first[:2]), state_of(*second[:2]))


def test_heads_follow_the_scaler_and_skip_the_step_that_it_skips():
    def projector(scaled):
        _, network, optimizer = parts(kind=torch.optim.SGD)
        method, scaler = DTSCHandler(UNLABELED, scatter_fraction=1), torch.amp.GradScaler("cpu", enabled=scaled)
        loop = TrainingLoop(method, network, optimizer, LOSS, LOADER, 1, scaler=scaler)
        for number, batch in enumerate(LOADER):
            optimizer.zero_grad()
            overflows = number == 1
            loss = loop.loss(loop.forward(batch), batch[1])
            scaler.scale(loss * ((torch.inf if scaled else 0) if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return method.heads["projector"].state_dict()

    torch.testing.assert_close(projector(True), projector(False))


def test_all_passes_follow_the_loops_autocast():
    method, network, optimizer = parts("mean_teacher")
    seen, loop = [], TrainingLoop(method, network, optimizer, LOSS, LOADER, 1)
    network[-1].register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        prediction = loop.forward(LOADER[0])
    assert loop.loss(prediction.float(), LOADER[0][1]).dtype == torch.float32 and seen == [torch.bfloat16] * 2


def test_a_loop_that_outlasts_its_epochs_stays_in_the_last_phase():
    method, network, optimizer = parts("semicvt")
    loop = TrainingLoop(method, network, optimizer, LOSS, LOADER, 1)
    for _ in range(3):
        epoch(loop, optimizer)
    assert method.terms["pseudo_label"] > 0


def test_heads_step_when_ignites_optimizer_does():
    _, network, optimizer = parts()
    method, steps = DTSCHandler(UNLABELED, scatter_fraction=1), []
    loop = TrainingLoop(method, network, optimizer, LOSS, LOADER, 2, accumulation_steps=2)
    trainer = create_supervised_trainer(
        network,
        optimizer,
        loop.loss,
        model_fn=lambda *_: loop.forward(trainer.state.batch),
        gradient_accumulation_steps=2,
    )

    @trainer.on(Events.ITERATION_COMPLETED)
    def count():
        steps.append(max((int(state["step"]) for state in method.heads.pieces["optimizer"].state.values()), default=0))

    trainer.run(LOADER, 2)
    assert steps == [0, 1, 1, 2, 2, 3]


def test_mistakes_in_a_loop_are_named():
    def fresh(**options):
        return TrainingLoop(*parts(), LOSS, options.pop("loader", LOADER), 2, **options)

    batch = LOADER[0]
    with refused("twice without loop.loss"):
        loop = fresh()
        loop.forward(batch), loop.forward(batch)
    with refused("loop.forward(batch)"):
        fresh().loss(torch.zeros(4, 3), batch[1])
    with refused("accumulation_steps"):
        epoch(fresh(), parts()[2])
    with refused("scaler="):
        loop = fresh()
        torch.amp.GradScaler("cpu").scale(loop.loss(loop.forward(batch), batch[1])).backward()
    with refused("once"):
        TrainingLoop(loop.method, *parts()[1:], LOSS, LOADER, 2)
    for wrong in (batch[0], (*batch, batch[1]), {"image": batch[0], "y": batch[1]}):
        with refused("prepare_batch"):
            fresh().forward(wrong)
    with refused("epoch_length"):
        fresh(loader=iter(LOADER))
    with refused("TrainingLoop", "create_supervised_trainer"):
        method, network, optimizer = parts()
        method.attach(create_supervised_trainer(network, optimizer, LOSS))
