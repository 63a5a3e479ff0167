"""A handler trains a user's task rightly, or refuses it at the first step."""

import pytest
import torch
import torch.nn.functional as F
from monai.losses import DiceLoss, FocalLoss
from monai.networks.nets import UNet
from timm.loss import AsymmetricLossMultiLabel, BinaryCrossEntropy, SoftTargetCrossEntropy
from torch import nn

from monai_dtsc.handlers.safeguard import SafeguardHandler
from monai_dtsc.methods import METHODS, DTSCHandler, MeanTeacherHandler, MixMatchHandler, NoTeacherHandler
from monai_dtsc.networks import AutocastInferer
from monai_dtsc.tasks import MultiClass, MultiLabel
from tests.making import batches, refused, small_network, trainer_for

IMAGES = batches(1, 4, 0)[0]["image"]
INDICES = torch.tensor([0, 1, 1, 0])
ONE_HOT, FLAGS = F.one_hot(INDICES).float(), INDICES[:, None].float()


def fit(outputs, labels, loss, last=None, kind=MeanTeacherHandler, **arguments):
    network = nn.Sequential(small_network(classes=outputs), last or nn.Identity())
    method = kind(batches(1, 3, 1), seed=0, **arguments)
    trainer_for(network, [(IMAGES, labels)], [method], loss=loss, decollate=False).run()
    return method, network


def wrapped(loss):
    return lambda outputs, labels: 2 * loss(outputs, labels)


def masked(outputs, labels):
    known = labels >= 0
    return F.binary_cross_entropy_with_logits(outputs[known], labels[known])


@pytest.mark.parametrize(
    ("task", "outputs", "labels", "loss"),
    [
        (MultiLabel, 1, FLAGS, FocalLoss()),
        (MultiLabel, 1, 0 * FLAGS, wrapped(nn.BCEWithLogitsLoss())),
        (MultiLabel, 1, INDICES, lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], y.float())),
        (MultiLabel, 2, ONE_HOT, FocalLoss(gamma=5, alpha=0.25)),
        (MultiLabel, 2, ONE_HOT, wrapped(nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0)))),
        (MultiLabel, 2, ONE_HOT, nn.MultiLabelSoftMarginLoss()),
        (MultiLabel, 2, ONE_HOT, AsymmetricLossMultiLabel()),
        (MultiLabel, 2, ONE_HOT - FLAGS, masked),
        (MultiLabel, 2, ONE_HOT.masked_fill(FLAGS > 0, torch.nan), masked),
        (MultiClass, 2, ONE_HOT, FocalLoss(use_softmax=True)),
        (MultiClass, 2, ONE_HOT, SoftTargetCrossEntropy()),
        (MultiClass, 2, ONE_HOT, lambda z, y: F.cross_entropy(z, y.argmax(1)) + 1e-4 * z.square().mean()),
        (MultiClass, 2, INDICES, wrapped(nn.CrossEntropyLoss(torch.tensor([1.0, 9]), label_smoothing=0.2))),
        (MultiClass, 3, INDICES, nn.MultiMarginLoss()),
        (MultiClass, 3, INDICES, BinaryCrossEntropy()),
        (MultiClass, 3, FLAGS, FocalLoss(to_onehot_y=True)),
    ],
)
def test_the_task_is_told_from_what_the_loss_does(task, outputs, labels, loss):
    method, _ = fit(outputs, labels, loss, kind=NoTeacherHandler)
    assert type(method.task) is task and all(term > 0 for term in method.terms.values())


def test_a_network_may_end_in_a_log_softmax():
    assert type(fit(3, INDICES, nn.NLLLoss(), nn.LogSoftmax(1))[0].task) is MultiClass


def test_telling_the_task_changes_nothing_that_is_trained():
    states = [
        fit(3, INDICES, loss, nn.Dropout(), METHODS["augseg"])[1].state_dict()
        for loss in (nn.CrossEntropyLoss(), F.cross_entropy)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("arguments", [{}, {"multi_label": True}])
@pytest.mark.parametrize(
    ("outputs", "labels", "loss", "last", "word"),
    [
        (1, 60 + FLAGS, nn.MSELoss(), None, "regression"),
        (1, FLAGS / 2, nn.MSELoss(), None, "regression"),
        (2, ONE_HOT, wrapped(nn.L1Loss()), None, "regression"),
        (2, ONE_HOT, nn.HuberLoss(), None, "regression"),
        (2, FLAGS / 3, lambda z, y: F.gaussian_nll_loss(z[:, :1], y, z[:, 1:].exp()), None, "regression"),
        (1, FLAGS, nn.BCELoss(), nn.Sigmoid(), "sigmoid"),
        (2, INDICES, lambda p, y: F.nll_loss(p.log(), y), nn.Softmax(1), "probabilities"),
        (8, INDICES, nn.CrossEntropyLoss(), nn.Unflatten(1, (2, 4)), "(2, 4)"),
    ],
)
def test_what_is_not_classification_from_logits_is_refused(outputs, labels, loss, last, word, arguments):
    with refused(word):
        fit(outputs, labels, loss, last, **arguments)


def test_a_loss_that_cannot_be_read_needs_the_users_word():
    def loss(outputs, labels):
        return F.cross_entropy(outputs, labels["class"])

    def run(**arguments):
        method = DTSCHandler(batches(1, 3, 1), **arguments)
        options = {"loss": loss, "prepare_batch": lambda batch, *_: batch, "decollate": False}
        trainer_for(small_network(), [(IMAGES, {"class": INDICES})], [method], **options).run()
        return method

    with refused("multi_label=False"):
        run()
    assert run(multi_label=False).terms["al_c"] > 0
    with refused("cannot tell"):
        fit(1, 2 * FLAGS - 1, nn.SoftMarginLoss())
    with refused("one output", "multi_label=True"):
        fit(1, FLAGS, FocalLoss(), multi_label=False)


@pytest.mark.parametrize(
    ("masks", "loss"), [(IMAGES > 0, DiceLoss(sigmoid=True)), ((IMAGES[:, 0] > 0).long(), nn.CrossEntropyLoss())]
)
def test_masks_are_refused(masks, loss):
    with refused("segmentation"):
        trainer_for(UNet(2, 1, 2, (2, 4), (2,)), [(IMAGES, masks)], [DTSCHandler([IMAGES])], loss=loss).run()


@pytest.mark.parametrize("name", ["dtsc_plus", "noteacher", "mixmatch", "unimatch"])
def test_logits_with_fewer_or_more_axes_train_the_same_weights(name):
    states = [
        fit(1, FLAGS.view(shape), nn.BCEWithLogitsLoss(), last, METHODS[name])[1].state_dict()
        for shape, last in (((4, 1), None), ((4,), nn.Flatten(0)), ((4, 1, 1, 1), nn.Unflatten(1, (1, 1, 1))))
    ]
    for state in states[1:]:
        torch.testing.assert_close(state, states[0])


class Tiles(nn.Module):
    def __init__(self, channel_axis):
        super().__init__()
        self.axis, self.convolution, self.head = channel_axis, nn.Conv2d(3, 4, 3), nn.Linear(4, 2)

    def forward(self, images):
        tiles = images.movedim(self.axis, -3).reshape(-1, 3, 8, 8)
        return self.head(self.convolution(tiles).mean((2, 3)).view(len(images), -1, 4).mean(1))


@pytest.mark.parametrize("name", ["dtsc", "fixmatch", "augseg"])
@pytest.mark.parametrize(("shape", "axis"), [((5, 3, 8, 8), 2), ((3, 3, 8, 8), 2), ((8, 8, 3), 3), ((5, 8, 8, 3), 4)])
def test_views_mix_neither_colours_nor_the_tiles_of_a_bag(name, shape, axis):
    red, network, seen = torch.zeros(4, *shape), Tiles(axis), []
    red.select(axis, 0).fill_(1)
    network.convolution.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].mean((2, 3))))
    trainer_for(network, [(red, INDICES)], [METHODS[name]([red], seed=0)]).run()
    r, g, b = torch.cat(seen).T
    assert (g - b).abs().max() < 0.06 and (r - g).min() > 0.3


def with_groups(method, rates, epochs=1):
    network = small_network(norm=False)
    groups = [{"params": network[0].parameters(), "lr": rates[0], "weight_decay": 0.5}] if rates[0] else []
    optimizer = torch.optim.Adam([*groups, {"params": network[-1].parameters()}], rates[1])
    return trainer_for(network, batches(1, 4, 0), [method], epochs, optimizer=optimizer)


@pytest.mark.parametrize("backbone_rate", [1e-5, 0])
@pytest.mark.parametrize(
    ("name", "second"), [("noteacher", "network2"), ("semicvt", "network2"), ("dtsc_plus", "colleague1")]
)
def test_second_networks_keep_the_users_parameter_groups(name, second, backbone_rate):
    method, before = METHODS[name](batches(1, 3, 1)), small_network(norm=False)
    method.add_companion("safeguard", safeguard := SafeguardHandler())
    with_groups(method, (backbone_rate, 1e-3)).run()
    for network in (method.others[second], safeguard["baseline"]):  # Adam's first step is as long as its rate
        assert (network[0].weight - before[0].weight).abs().max().item() == pytest.approx(backbone_rate, rel=0.01)
    assert (safeguard["baseline"][-1].weight - before[-1].weight).abs().max().item() == pytest.approx(1e-3, rel=0.01)
    assert safeguard.pieces["optimizer"].param_groups[0]["weight_decay"] == (0.5 if backbone_rate else 0)


@pytest.mark.parametrize("backbone_rate", [1e-5, 0])
def test_second_networks_resume_from_a_state_with_one_group(backbone_rate):
    first, resumed = NoTeacherHandler(batches(1, 3, 1)), NoTeacherHandler(batches(1, 3, 1))
    trainer_for(small_network(norm=False), batches(1, 4, 0), [first], 3).run()
    resumed.load_state_dict(first.state_dict())
    with_groups(resumed, (backbone_rate, 1e-3)).run()
    optimizer = resumed.others.pieces["optimizer"]
    assert [group["lr"] for group in optimizer.param_groups] == ([1e-5, 1e-3] if backbone_rate else [1e-3])
    assert all(state["step"] == 4 and state["exp_avg"].shape == p.shape for p, state in optimizer.state.items())


def test_mixmatch_trains_every_weight_in_bfloat16():
    network, shape, cached = small_network(), (1, 32, 32), []
    network.register_forward_pre_hook(
        lambda *_: cached.append(torch.is_autocast_cache_enabled() and not torch.is_grad_enabled())
    )
    method = MixMatchHandler(batches(1, 3, 1, shape))
    trainer_for(network, batches(1, 4, 0, shape), [method], 1, inferer=AutocastInferer()).run()
    assert not any(cached)
    assert all(parameter.grad is not None and parameter.grad.any() for parameter in network.parameters())


def test_an_outer_autocast_is_not_cancelled():
    network, seen = small_network(), []
    network.register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.float16):
        assert AutocastInferer(False)(IMAGES, network).dtype == torch.float32
    assert seen == [torch.float16]
