"""Which passes are recorded. The recordings themselves are tested in tests/gpu."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from monai_dtsc.networks import frozen_statistics, graphs


@pytest.fixture
def step(monkeypatch):
    """Runs one step's passes, given by their rows, and returns each one's recording or None."""
    monkeypatch.setattr(graphs, "Recording", lambda *_: SimpleNamespace(parameters=[], name=object()))
    monkeypatch.setattr(graphs._Replay, "apply", lambda recording, images: recording)
    replays, network = graphs.Replays(), nn.BatchNorm1d(2)

    def run(*rows):
        replays.next_step()
        results = [replays(network, torch.rand(count, 2), False) for count in rows]
        return [getattr(result, "name", None) for result in results]

    run.network = network
    return run


def test_two_like_passes_in_a_step_each_get_their_own_recording_at_the_third_step(step):
    assert step(4, 4) == step(4, 4) == [None, None]
    first, second = step(4, 4)
    assert first and second and first is not second
    assert step(4, 4) == [first, second]


def test_a_recording_is_not_replayed_in_another_mode_or_after_a_step_without_it(step):
    assert [step(4) for _ in range(3)][-1] != [None]
    with frozen_statistics(step.network):
        assert step(4) == [None]
    assert [step(4) for _ in range(4)] == [[None]] * 4
    assert step(4) != [None]
