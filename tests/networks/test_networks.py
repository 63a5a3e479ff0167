import pytest
import timm
import torch
from safetensors.torch import save_file

from monai_dtsc.networks import AutocastInferer, Classifier, collate_scans, to_channels_last
from monai_dtsc.networks.volumes import inflate
from tests.making import refused


@pytest.mark.parametrize("name", ["resnet10t", "densenet121"])
def test_inflated_network_starts_as_the_2d_one(name):
    flat, picture = timm.create_model(name, in_chans=1, num_classes=0).eval(), torch.rand(1, 1, 32, 32)
    with torch.no_grad():
        expected = flat(picture)
        torch.testing.assert_close(
            inflate(flat).eval()(picture[..., None].repeat(1, 1, 1, 1, 32)), expected, atol=1e-4, rtol=1e-3
        )


def test_a_scans_output_is_the_same_alone_and_among_other_depths():
    network = Classifier("small", 1, 3, (16, 16, 9), "slices").eval()
    scans = [torch.rand(1, 16, 16, depth) for depth in (2, 9, 5)]
    together = network(collate_scans([{"image": scan} for scan in scans])["image"])
    torch.testing.assert_close(together, torch.cat([network(scan[None]) for scan in scans]))


def test_a_local_weights_file_is_loaded_and_adapted_to_grey(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = timm.create_model("test_resnet")
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    network = Classifier("test_resnet", 1, 2, (32, 32), weights=str(tmp_path / "model.safetensors"))
    torch.testing.assert_close(network.backbone.conv1[0].weight, source.conv1[0].weight.sum(1, keepdim=True))
    with refused("model.safetensors", "resnet18"):
        Classifier("resnet18", 1, 2, (32, 32), weights=str(tmp_path / "model.safetensors"))
    with refused("huggingface.co/timm/test_resnet", "--weights"):
        Classifier("test_resnet", 1, 2, (32, 32), weights="pretrained")


def test_cvt13_matches_the_published_architecture_and_loads_its_files(tmp_path):
    from transformers import CvtConfig, CvtForImageClassification

    source, pictures = CvtForImageClassification(CvtConfig(num_labels=2)).eval(), torch.rand(2, 3, 64, 64)
    source.save_pretrained(tmp_path)
    network = Classifier("cvt13", 3, 2, (64, 64), weights=str(tmp_path / "model.safetensors")).eval()
    assert sum(source.config.depth) == 13
    torch.testing.assert_close(source.classifier(network.backbone(pictures)), source(pictures).logits)
    grey = to_channels_last(Classifier("cvt13", 1, 2, (64, 64), weights=str(tmp_path / "model.safetensors")))
    AutocastInferer()(pictures[:, :1], grey).sum().backward()
    assert grey.head.weight.grad.any()


@pytest.mark.parametrize(
    ("size", "kind"), [((32, 32), torch.bfloat16), ((16, 16), torch.float32), ((32, 32, 8), torch.float32)]
)
def test_bfloat16_is_used_only_where_its_cpu_gradients_are_right(size, kind):
    network, seen = Classifier("small", 1, 2, size, "inflate"), []
    network.head.register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
    assert AutocastInferer()(torch.rand(2, 1, *size), network).dtype == torch.float32
    assert seen == [kind]
