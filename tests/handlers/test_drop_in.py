"""A handler added to someone's own trainer."""

import re
import shlex

import pytest
import timm
import torch
from fire.parser import DefaultParseValue
from ignite.engine import Events
from ignite.metrics import Accuracy
from monai.bundle import ConfigParser
from monai.bundle import run as run_bundle
from monai.data import DataLoader, MetaTensor
from monai.handlers import LrScheduleHandler, StatsHandler, from_engine
from monai.networks import nets
from monai.transforms import Activationsd
from torch import nn
from torch.overrides import TorchFunctionMode

from monai_dtsc import DTSCHandler
from monai_dtsc.handlers import EMATeacherHandler, SemiSupervisedHandler
from monai_dtsc.methods import METHODS
from monai_dtsc.networks import SlicePooling, collate_scans
from tests.making import ROOT, batches, refused, small_network, train, trainer_for

NETWORKS = {
    "densenet": lambda d: nets.DenseNet(d, 1, 3, init_features=4, growth_rate=4, block_config=(1, 1)),
    "resnet": lambda d: nets.ResNet("basic", [1, 1, 1, 1], [4, 4, 8, 8], d, 1, num_classes=3),
    "efficientnet": lambda d: nets.EfficientNet(["r1_k3_s11_e1_i32_o8_se0.25"], d, 1, 3, image_size=16),
    "vit": lambda d: nets.ViT(1, 16, 8, 16, 16, 1, 2, classification=True, num_classes=3, spatial_dims=d),
    "timm": lambda d: timm.create_model("test_convnext", in_chans=1, num_classes=3),
}


@pytest.mark.parametrize(
    ("name", "dims"), [(name, dims) for name in NETWORKS for dims in (2, 3) if (name, dims) != ("timm", 3)]
)
def test_works_with_stock_networks(name, dims):
    shape = (1, *[32 if name == "timm" else 16] * dims)
    method = DTSCHandler(batches(1, 3, 1, shape, labeled=False), scatter_fraction=0.5)
    loss = (lambda pred, label: nn.functional.cross_entropy(pred[0], label)) if name == "vit" else None
    trainer = trainer_for(NETWORKS[name](dims), batches(1, 2, 0, shape), [method], loss=loss, decollate=name != "vit")
    trainer.run()
    assert method.terms["al_c"] > 0 and method.terms["rl_c"] > 0


def test_the_users_handlers_see_only_their_own_rows():
    cases = [{"image": MetaTensor(torch.randn(1, 8, 8), meta={"name": str(k)}), "label": k % 3} for k in range(6)]
    network = small_network()
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    method = DTSCHandler(DataLoader([{"image": case["image"] + 1} for case in cases], batch_size=5), scatter_fraction=1)
    schedule = LrScheduleHandler(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), print_lr=False)
    trainer = trainer_for(
        network,
        DataLoader(cases, batch_size=3),
        [schedule, method, StatsHandler(output_transform=from_engine(["loss"], first=True))],
        optimizer=optimizer,
        postprocessing=Activationsd("pred", softmax=True),
        key_train_metric={"accuracy": Accuracy(from_engine(["pred", "label"]))},
        accumulation_steps=2,
        amp=True,
    )
    trainer.run()
    assert [row["image"].meta["name"] for row in trainer.state.batch] == ["3", "4", "5"]
    assert all(
        torch.equal(row["image"], case["image"]) for row, case in zip(trainer.state.output, cases[3:], strict=True)
    )
    assert trainer.state.output[0]["pred"].sum().item() == pytest.approx(1)
    assert len(optimizer.param_groups) == 1
    heads = method.heads.pieces["optimizer"]
    assert isinstance(heads, torch.optim.SGD) and heads.param_groups[0]["lr"] == 0.05


def trained(labeled, unlabeled, network=None, **options):
    network = network or small_network()
    trainer_for(network, labeled, [DTSCHandler(unlabeled, seed=0)], **options).run()
    return network.state_dict()


def test_every_form_of_batch_gives_the_same_weights():
    labeled, unlabeled = batches(3, 4, 0), batches(2, 5, 1, labeled=False)
    expected, pairs = trained(labeled, unlabeled), [(batch["image"], batch["label"]) for batch in labeled]
    torch.testing.assert_close(trained(pairs, [batch["image"] for batch in unlabeled]), expected)
    torch.testing.assert_close(trained(pairs, [[batch["image"]] for batch in unlabeled]), expected)
    renamed = [{"img": image, "y": label} for image, label in pairs], [{"img": batch["image"]} for batch in unlabeled]
    torch.testing.assert_close(trained(*renamed, prepare_batch=lambda batch, *_: (batch["img"], batch["y"])), expected)
    torch.testing.assert_close(trained(labeled, unlabeled, compile=True, compile_kwargs={"backend": "eager"}), expected)


def test_heads_follow_the_users_gradient_scaler():
    def projector(scaled):
        method = DTSCHandler(batches(2, 5, 1), scatter_fraction=1, seed=0)
        network = small_network()
        trainer = trainer_for(
            network, batches(3, 4, 0), [method], optimizer=torch.optim.SGD(network.parameters(), 0.5), amp=scaled
        )
        trainer.add_event_handler(
            Events.STARTED, lambda: setattr(trainer, "scaler", torch.amp.GradScaler("cpu", enabled=scaled))
        )
        trainer.run()
        return method.heads["projector"].state_dict()

    torch.testing.assert_close(projector(True), projector(False))


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("acpl", "esl")])  # they call scikit-learn
def test_a_step_never_reads_a_value_back_from_the_device(name):
    reads = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    network = small_network()
    method = METHODS[name](batches(2, 5, 1), **({"gamma": [0.1] * 3} if name == "noteacher_ga" else {}))
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    with Watch():
        trainer_for(network, batches(3, 4, 0), [method], optimizer=optimizer, decollate=False).run()
    assert not reads and method.terms


def test_scans_of_different_depth_train_together():
    network = nn.Sequential(SlicePooling(small_network()[:-1]), nn.Linear(24, 3))
    loaders = [
        DataLoader(
            [{"image": torch.randn(1, 8, 8, depth), "label": 1} for depth in depths],
            batch_size=2,
            collate_fn=collate_scans,
        )
        for depths in ((3, 5), (7, 2))
    ]
    trainer_for(network, loaders[0], [method := DTSCHandler(loaders[1])]).run()
    assert method.terms["al_c"] > 0


@pytest.mark.parametrize(
    ("unlabeled", "options", "words"),
    [
        ([], {}, "yields nothing"),
        (batches(1, 2, 0, (1, 9, 9)), {}, "same preprocessing"),
        (batches(1, 2, 0), {"feature_layer": "fc"}, "'fc'"),
    ],
)
def test_mistakes_are_named(unlabeled, options, words):
    with refused(words):
        trainer_for(small_network(), batches(1, 2, 0), [DTSCHandler(unlabeled, **options)]).run()


def test_overlay_turns_a_supervised_bundle_into_dtsc(pictures, tmp_path):
    (line,) = (line for line in (ROOT / "docs" / "handlers.md").read_text().splitlines() if "--config_file" in line)
    words = shlex.split(line)
    files = [str(ROOT / name) for name in DefaultParseValue(words[words.index("--config_file") + 1])]
    keys = {"dataset_dir": str(pictures), "classes": ["across", "down"], "epochs": 1, "network_def#block_config": [1]}
    states = []
    for count in (1, 2):
        run_bundle("training", config_file=files[:count], output_dir=str(tmp_path / str(count)), **keys)
        states.append(torch.load(tmp_path / str(count) / "model.pt", weights_only=True))
    assert states[0].keys() == states[1].keys()
    assert not torch.equal(states[0]["features.conv0.weight"], states[1]["features.conv0.weight"])


def test_the_documented_compositions_train(tmp_path):
    page = (ROOT / "docs" / "handlers.md").read_text()
    (tmp_path / "parts.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    parser = ConfigParser(ConfigParser.load_config_file(tmp_path / "parts.yaml"))
    parser["unlabeled_loader"] = "$[__import__('torch').randn(4, 1, 8, 8)]"
    trainer_for(small_network(), batches(2, 4, 0), [method := parser.get_parsed_content("method")]).run()
    assert method.terms["rl_c"] > 0


def test_the_documented_method_runs_in_a_bundle_from_outside_the_package(pictures, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "adding.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    run = train(tmp_path / "run", dataset_dir=pictures, method="mine.MyHandler", method_args={"threshold": 0.1})
    assert re.search(r"pseudo_label 0\.\d*[1-9].*relation", (run / "log.txt").read_text())


def test_a_method_can_have_a_constructor_of_its_own():
    class Mine(SemiSupervisedHandler):
        def __init__(self, unlabeled_loader, **wiring):
            super().__init__(unlabeled_loader, **wiring)
            self.teacher = self.keep("teacher", EMATeacherHandler(0.9))

        def loss_terms(self, step):
            return {"gap": (step.student.logits - step.run(self.teacher.network, step.view(1)).logits).abs().mean()}

    trainer_for(small_network(), batches(2, 4, 0), [method := Mine(batches(1, 4, 1), seed=1)]).run()
    assert method.terms["gap"] > 0
