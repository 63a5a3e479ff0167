"""Networks that take more than an image, and networks whose logits are not (rows, classes)."""

from collections import namedtuple

import pytest
import torch
from monai.engines import PrepareBatchExtraInput
from monai.transforms import Identity
from torch import nn
from torch.utils.data import DataLoader

from monai_dtsc import TrainingLoop
from monai_dtsc.handlers import WithStrongViews
from monai_dtsc.handlers.safeguard import SafeguardHandler
from monai_dtsc.methods import METHODS, DTSCHandler, MeanTeacherHandler
from tests.handlers.test_loop import documented
from tests.making import batches, refused, small_network, trainer_for
from tests.methods.test_every_method import OPTIONS


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.clinical = small_network()[:-1], nn.Linear(26, 3), nn.Linear(2, 2)

    def forward(self, images, values=None):
        images, values = images if values is None else (images, values)
        return self.head(torch.cat([self.encoder(images), self.clinical(values)], dim=1))


def cases(numbers):
    """A case's corner and its values both tell its number."""
    made = [{"image": batches(1, 1, k)[0]["image"][0], "values": torch.tensor([k, -k]) / 10} for k in numbers]
    for case in made:
        case["image"][0, 0, 0] = case["values"][0]
    return made


LABELED = [case | {"label": k % 3} for k, case in enumerate(cases(range(8)))]
UNLABELED = cases(range(8, 20))
EXTRA = PrepareBatchExtraInput("values")


def fit(method, labeled=LABELED, prepare=EXTRA, network=None):
    network = network or Fusion()
    trainer_for(network, DataLoader(labeled, 4), [method], prepare_batch=prepare, decollate=False).run()
    return network.state_dict()


@pytest.mark.parametrize("name", METHODS)
def test_every_row_of_every_pass_gets_its_own_values(name, monkeypatch):
    """There are as many unlabelled rows as labelled ones, so that a mix-up would have the right shape."""
    options = OPTIONS.get(name, {}) | dict.fromkeys(["epsilon"] if name in ("vat", "co_training") else [], 1e-4)
    if issubclass(METHODS[name], WithStrongViews):
        options["strong"] = Identity()
    if name == "augseg":  # a pasted box could cover the corner
        monkeypatch.setattr("monai_dtsc.methods.augseg.random_box", lambda view, *_: torch.zeros_like(view).bool())
    method, network, seen = METHODS[name](DataLoader(UNLABELED, 4), Identity(), **options), Fusion(), []
    method.add_companion("safeguard", SafeguardHandler())
    network.register_forward_pre_hook(lambda _, inputs: seen.append((inputs[0][:, 0, 0, 0], inputs[1][:, 0])))
    fit(method, network=network)
    corners, values = map(torch.cat, zip(*seen, strict=True))
    torch.testing.assert_close(corners, values, atol=1e-3, rtol=0)
    assert values.max() > 0.75 or name == "supervised"


def test_features_come_from_the_last_layer_that_the_images_reach():
    fit(method := DTSCHandler(DataLoader(UNLABELED, 4)))
    assert method.feature_layer == "head"


Case = namedtuple("Case", "image values label")


def parted(case):
    return {"image": case["image"], "a": case["values"][0], "b": case["values"][1]}


@pytest.mark.parametrize(
    ("labeled", "unlabeled", "prepare"),
    [
        (dict, lambda c: {"label": -1, **c}, lambda b: (b["image"], b["label"], (), {"values": b["values"]})),
        (lambda c: Case(**c), lambda c: (*c.values(),), lambda b: ((b.image, b.values), b.label)),
        (lambda c: (c["image"], c["label"], c["values"]), lambda c: (*c.values(),), lambda b: (b[::2], b[1])),
        (lambda c: ((c["image"], c["values"]), c["label"]), lambda c: (*c.values(),), tuple),
        (
            lambda c: parted(c) | {"odd": c["label"] % 2, "high": c["label"] // 2},
            lambda c: dict(reversed(parted(c).items())),
            lambda b: ((b["image"], torch.stack([b["a"], b["b"]], 1)), b["odd"] + 2 * b["high"]),
        ),
        (
            lambda c: c | {"values": str(c["values"][0].item())},
            lambda c: c | {"values": str(c["values"][0].item())},
            lambda b: ((b["image"], torch.tensor([[float(v), -float(v)] for v in b["values"]])), b["label"]),
        ),
    ],
)
def test_every_form_of_batch_gives_the_same_weights(labeled, unlabeled, prepare):
    expected = fit(MeanTeacherHandler(DataLoader(UNLABELED, 3), seed=0))
    method = MeanTeacherHandler(DataLoader([unlabeled(case) for case in UNLABELED], 3), seed=0)
    found = fit(method, [labeled(case) for case in LABELED], lambda batch, *_: prepare(batch))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_documented_clinical_values_train_in_a_plain_loop():
    expected, network = fit(DTSCHandler(DataLoader(UNLABELED, 4))), Fusion()
    loader, optimizer = DataLoader(LABELED, 4), torch.optim.Adam(network.parameters(), 0.01)
    names = {"TrainingLoop": TrainingLoop, "method": DTSCHandler(DataLoader(UNLABELED, 4)), "max_epochs": 2}
    names |= {"network": network, "optimizer": optimizer, "loss_function": nn.CrossEntropyLoss(), "loader": loader}
    exec(documented("Further inputs").replace("clinical", "values"), names)
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        names["loop"].loss(names["loop"].forward(batch), batch["label"]).backward()
        optimizer.step()
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


def test_inputs_that_cannot_be_given_to_each_row_are_refused():
    class Mine(MeanTeacherHandler):
        def loss_terms(self, step):
            return {"sum": self.teach(step, step.view(1) + 1).logits.sum()}

    with refused("batch['values']", "unlabeled_loader"):
        fit(DTSCHandler(DataLoader([{"image": case["image"]} for case in UNLABELED], 4)))
    with refused("batch['values']", "(2,)", "(3,)"):
        fit(DTSCHandler(DataLoader([case | {"values": torch.ones(3)} for case in UNLABELED], 4)))
    with refused("takes the labels"):
        fit(DTSCHandler(DataLoader(LABELED, 4)), prepare=PrepareBatchExtraInput("label"))
    with refused("second image", "channels"):
        fit(DTSCHandler([]), [case | {"values": case["image"]} for case in LABELED])
    with refused("Mine", "step.showing"):
        fit(Mine(DataLoader(UNLABELED, 4)))


class Reshaped(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, logits):
        return self.change(logits)


SHAPES = {
    "(N,)": (1, lambda rows: rows[:, 0]),
    "(N, 1, 1, 1)": (1, lambda rows: rows[..., None, None]),
    "one output, squeezed": (1, torch.squeeze),
    "(N, C, 1, 1)": (3, lambda rows: rows[..., None, None]),
    "(N, 1, C)": (3, lambda rows: rows[:, None]),
    "classes, squeezed": (3, torch.squeeze),
}


def with_logits(name, outputs, change):
    """The last batch of each loader has a single case."""
    method = METHODS[name](DataLoader([case["image"] for case in UNLABELED[:4]], 3), seed=0, **OPTIONS.get(name, {}))
    method.add_companion("safeguard", SafeguardHandler())
    labels = torch.eye(3)[[0, 1, 2, 0, 0], :outputs]
    loader = DataLoader([(case["image"], row) for case, row in zip(LABELED, labels, strict=False)], 4)
    network = nn.Sequential(small_network(classes=outputs), Reshaped(change))

    def loss(logits, labels):
        assert logits.shape == change(labels).shape or len(labels) == 1
        kind = nn.BCEWithLogitsLoss if outputs == 1 else nn.CrossEntropyLoss
        return kind()(logits.view(labels.shape), labels)

    trainer_for(network, loader, [method], 1, loss=loss, decollate=False).run()
    return network.state_dict(), method.companions["safeguard"]["baseline"].state_dict()


@pytest.mark.parametrize("name", ["dtsc_plus", "co_training"])
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_of_any_shape_train_the_same_weights(shape, name):
    outputs, change = SHAPES[shape]
    torch.testing.assert_close(with_logits(name, outputs, change), with_logits(name, outputs, lambda rows: rows))
