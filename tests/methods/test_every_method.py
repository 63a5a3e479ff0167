import pytest
import torch
from ignite.engine import Events
from monai.handlers import CheckpointLoader, CheckpointSaver
from monai.transforms import Identity
from torch import nn
from torch.utils.data import DataLoader

from monai_dtsc.methods import METHODS, NoTeacherGAHandler, NoTeacherHandler, VATHandler
from tests.making import batches, refused, small_network, trainer_for

SEMI_SUPERVISED = [name for name in METHODS if name != "supervised"]
OPTIONS = {
    "noteacher_ga": {"gamma": [0.1, 0.3, 0.6]},
    **dict.fromkeys(["pseudo_label", "fixmatch", "unimatch", "augseg", "simple", "comatch", "esl"], {"threshold": 0.3}),
    "acpl": {"rounds": 2, "neighbors": 3},
    "dtsc": {"scatter_fraction": 0.6},
}


def setup(name, unlabeled, findings=False, handlers=()):
    network = small_network(norm=False)  # batch norm would let unlabelled rows act without any loss
    method = METHODS[name](unlabeled, seed=0, **OPTIONS.get(name, {}))
    loss = nn.BCEWithLogitsLoss() if findings else None
    return trainer_for(network, batches(2, 4, 0, findings=findings), [method, *handlers], epochs=3, loss=loss), method


def trained(*arguments, **options):
    trainer, _ = setup(*arguments, **options)
    trainer.run()
    return nn.utils.parameters_to_vector(trainer.network.parameters())


@pytest.mark.parametrize("findings", [False, True])
@pytest.mark.parametrize("name", SEMI_SUPERVISED)
def test_unlabelled_images_change_the_result_and_hidden_labels_cannot(name, findings):
    if findings and not METHODS[name].takes_findings:
        with refused(METHODS[name].__name__, "multi-label"):
            trained(name, batches(2, 6, 1), findings)
        return
    result = trained(name, batches(2, 6, 1, labeled=False), findings)
    assert torch.equal(result, trained(name, batches(2, 6, 1), findings))
    assert not torch.allclose(result, trained(name, batches(2, 6, 2), findings), atol=1e-5)


@pytest.mark.parametrize("epoch", [1, 2])
@pytest.mark.parametrize("name", METHODS)
def test_monais_own_checkpoints_resume_exactly(name, epoch, tmp_path):
    states = []
    for resume in (False, True):
        trainer, method = setup(name, batches(2, 6, 1))
        pieces = {"net": trainer.network, "optimizer": trainer.optimizer, "method": method, "trainer": trainer}
        if resume:
            CheckpointLoader(str(tmp_path / f"checkpoint_epoch={epoch}.pt"), pieces).attach(trainer)
        else:
            CheckpointSaver(str(tmp_path), pieces, save_interval=1).attach(trainer)
        trainer.run()
        states.append([network.state_dict() for network in (trainer.network, *method.networks().values())])
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_trains_a_3d_network_with_batch_norm(name):
    network = nn.Sequential(
        nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.AdaptiveAvgPool3d(2), nn.Flatten(), nn.Linear(32, 3)
    )
    before = network[0].weight.clone()
    method = METHODS[name](batches(2, 3, 1, (1, 6, 5, 4)), **OPTIONS.get(name, {}))
    trainer_for(network, batches(3, 2, 0, (1, 6, 5, 4)), [method]).run()
    assert network[0].weight.isfinite().all() and not torch.equal(before, network[0].weight)
    assert len(method.terms) > 1 or name == "supervised"


def test_noteacher_trains_each_of_three_different_networks():
    method = NoTeacherHandler(batches(2, 6, 1), variances=[0.25] * 3, ema=0)
    trainer, heads = trainer_for(small_network(), batches(2, 4, 0), [method]), []
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: heads.append([n[-1].weight.clone() for n in method.networks().values()])
    )
    trainer.run()
    assert len(heads[0]) == 2 and (heads[0][0] - heads[0][1]).abs().max() > 0.1
    assert not any(map(torch.equal, heads[0], heads[-1]))


def test_gamma_is_estimated_from_the_labelled_counts_and_the_prevalence():
    labeled = DataLoader([(torch.randn(1, 8, 8), label) for label in (0, 0, 0, 1)], 4)
    method = NoTeacherGAHandler(DataLoader(list(torch.randn(8, 1, 8, 8)), 4), prevalence=[1, 3])
    trainer_for(small_network(classes=2), labeled, [method], epochs=60).run()
    assert method.labeling_chance(None, torch.zeros(0, 2)).tolist() == pytest.approx([3 / 5, 1 / 7], abs=0.01)


def test_vat_moves_a_linear_model_by_epsilon_across_its_boundary():
    changes = []

    class Watched(VATHandler):
        def adversarial_change(self, step, clean):
            changes.append(
                super().adversarial_change(step, clean).flatten(1)
                / step.student_view.flatten(1).std(1, False, keepdim=True)
            )
            assert all(parameter.grad is None for parameter in network.parameters())
            return super().adversarial_change(step, clean)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    across = (network[1].weight[0] - network[1].weight[1]).detach()
    trainer_for(
        network,
        [(torch.randn(2, 1, 8, 8), torch.tensor([0, 1]))],
        [Watched(batches(1, 3, 1), Identity(), epsilon=2)],
        1,
    ).run()
    assert changes[0].norm(dim=1).tolist() == pytest.approx([2] * 5, rel=1e-4)
    assert torch.cosine_similarity(changes[0], across[None]).abs().tolist() == pytest.approx([1] * 5, rel=1e-4)
