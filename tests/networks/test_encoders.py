"""Encoders from Hugging Face and from folders. Each is tiny and random, so nothing is downloaded."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

import monai_dtsc
from monai_dtsc.model.building import build
from monai_dtsc.networks import Classifier, feature_maps, look_up
from monai_dtsc.networks.encoders.from_transformers import FAMILIES
from monai_dtsc.networks.encoders.rates import TRANSFORMER_RATE, highest_rate
from tests.making import refused, train, weights

MEAN, STD = [0.1, 0.2, 0.6], [0.2, 0.4, 0.3]
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"image_size": 56, "patch_size": 14}
STAGES = {"hidden_sizes": [32, 32, 32, 32], "depths": [1, 1, 1, 1], "embedding_size": 8}
STAGES |= {"groups_width": 8, "num_groups": 4}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 1], "image_size": 56}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def saved(folder, kind="dinov2", **changes):
    """Write a model as `transformers` does, and return it."""
    torch.manual_seed(0)
    model_class = getattr(transformers, FAMILIES[kind].model)
    fields = VIT if FAMILIES[kind].final_norm else SWIN if "swin" in kind else STAGES
    model = model_class(model_class.config_class(**fields | changes)).eval()
    model.save_pretrained(folder)
    edit(folder / "config.json", model_type=kind)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model


def saved_by_timm(folder):
    arguments = {"depth": 2, "embed_dim": 16, "num_heads": 2, "img_size": 32, "init_values": 0.5}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=5, **arguments).eval()
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": arguments | {"dynamic_img_size": True}}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": {"mean": MEAN, "std": STD}}))
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def normalized(pictures):
    return (pictures - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def features(network, pictures):
    return network.eval().backbone(network.normalize(pictures))


def reopened(network):
    twin = build(json.loads(json.dumps(network.config())), False, Path("model.json"))
    twin.load_state_dict(network.state_dict())
    return twin.eval()


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_computes_what_transformers_does_and_takes_grey_input_of_any_size(kind, tmp_path):
    source, pictures = saved(tmp_path, kind), torch.rand(2, 3, 56, 56)
    output = source(normalized(pictures))
    expected = {
        "pooler": lambda: output.pooler_output.flatten(1),
        "class": lambda: output.last_hidden_state[:, 0],
        "mean": lambda: output.last_hidden_state.mean(dim=1),
    }[FAMILIES[kind].pooling]()
    network = Classifier(str(tmp_path), 3, 2, (56, 56), weights="pretrained")
    torch.testing.assert_close(features(network, pictures), expected, atol=1e-4, rtol=1e-3)

    grey, pictures = Classifier(str(tmp_path), 1, 2, (33, 45), weights="pretrained"), torch.rand(2, 1, 33, 45)
    grey(pictures).sum().backward()
    assert all(parameter.grad is not None for parameter in grey.parameters() if parameter.requires_grad)
    assert feature_maps(grey.backbone, grey.normalize(pictures))[-1].shape[:2] == (2, grey.head.in_features)
    assert torch.equal(reopened(grey)(pictures), grey.eval()(pictures))


def test_token_grids_leave_out_the_class_token_and_the_registers(tmp_path):
    source, pictures = saved(tmp_path, "dinov2_with_registers", num_register_tokens=3), torch.rand(2, 3, 28, 42)
    maps = feature_maps(Classifier(str(tmp_path), 3, 2, (28, 42), weights="pretrained").backbone, pictures)
    assert [each.shape for each in maps] == [(2, 16, 6)] * 2
    torch.testing.assert_close(maps[-1], source(pictures).last_hidden_state[:, 4:].mT)


def test_the_vision_half_of_clip_is_taken_with_clips_normalisation(tmp_path):
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    source = transformers.CLIPModel(transformers.CLIPConfig(vision_config=VIT, text_config=text)).eval()
    source.save_pretrained(tmp_path)
    network, pictures = Classifier(str(tmp_path), 3, 2, (56, 56), weights="pretrained"), torch.rand(2, 3, 56, 56)
    assert network.mean.flatten().tolist() == pytest.approx([0.481, 0.458, 0.408], abs=1e-3)
    torch.testing.assert_close(network.backbone(pictures), source.vision_model(pictures).pooler_output)


@pytest.mark.parametrize("channels", [1, 4])
def test_equal_channels_give_what_a_grey_colour_picture_does(channels, tmp_path):
    source, picture = saved(tmp_path), torch.rand(2, 1, 28, 28)
    first = source.embeddings.patch_embeddings.projection
    first.weight.data[:] = first.weight.data[:, :1].clone()
    source.save_pretrained(tmp_path)
    backbone = Classifier(str(tmp_path), channels, 2, (28, 28), weights="pretrained").backbone
    torch.testing.assert_close(
        backbone(picture.repeat(1, channels, 1, 1)), source(picture.repeat(1, 3, 1, 1)).pooler_output
    )


def test_every_pixel_of_a_volume_reaches_the_patches_and_blocks_freeze(tmp_path):
    saved(tmp_path)
    network = Classifier(str(tmp_path), 1, 2, (32, 32, 2), weights="pretrained")
    volume = torch.rand(1, 1, 32, 32, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()
    network(volume)[0, 0].backward()
    assert volume.grad.abs().sum(dim=-1).all()
    network.freeze("1 block")
    learns = {name: p.requires_grad for name, p in network.backbone.network.model.named_parameters()}
    assert learns == {name: name.startswith(("encoder.layer.1.", "layernorm.")) for name in learns}


@pytest.mark.parametrize("prefix", ["", "local-dir:"])
def test_a_timm_folder_gives_its_arguments_weights_and_normalisation(prefix, tmp_path):
    source, pictures = saved_by_timm(tmp_path), torch.rand(2, 3, 32, 32)
    network = Classifier(f"{prefix}{tmp_path}", 3, 2, (32, 32), weights="pretrained")
    expected = source.forward_head(source.forward_features(normalized(pictures)), pre_logits=True)
    torch.testing.assert_close(features(network, pictures), expected)
    grey, pictures = Classifier(str(tmp_path), 1, 2, (50, 50), weights="pretrained"), torch.rand(2, 1, 50, 50)
    assert torch.equal(reopened(grey)(pictures), grey.eval()(pictures))


@pytest.mark.parametrize("name", ["hf-hub:owner/model@v2", "owner/model@v2"])
def test_a_name_on_hugging_face_is_fetched_at_its_revision(name, tmp_path):
    source = saved_by_timm(tmp_path)
    with patch("huggingface_hub.hf_hub_download", side_effect=lambda _, file, revision: tmp_path / file) as download:
        network = Classifier(name, 3, 2, (32, 32), weights="pretrained")
    assert {(call.args[0], call.kwargs["revision"]) for call in download.call_args_list} == {("owner/model", "v2")}
    assert torch.equal(network.backbone.pos_embed, source.pos_embed) and network.config()["backbone"] == "owner/model"


def test_the_kind_of_a_folder_sets_its_rate(tmp_path):
    rates = []
    for kind in ("dinov2", "convnext", "resnet"):
        saved(tmp_path / kind, kind)
        rates.append(highest_rate(str(tmp_path / kind), look_up(str(tmp_path / kind))))
    assert rates == [TRANSFORMER_RATE, 2e-4, float("inf")]


def test_a_checkpoint_fills_a_transformers_encoder_or_is_refused(tmp_path):
    saved(tmp_path)
    source = saved(tmp_path / "other", initializer_range=0.1)
    published = load_file(tmp_path / "other" / "model.safetensors")
    torch.save({"teacher": {f"backbone.{name}": tensor for name, tensor in published.items()}}, tmp_path / "a.pt")
    network = Classifier(str(tmp_path), 3, 2, (56, 56), weights=str(tmp_path / "a.pt"))
    torch.testing.assert_close(network.backbone.model.state_dict(), source.state_dict())
    for layers, words in ((1, "unfilled"), (3, "layers that the backbone lacks")):
        saved(tmp_path / "other", num_hidden_layers=layers)
        with refused(words):
            Classifier(str(tmp_path), 3, 2, (56, 56), weights=str(tmp_path / "other" / "model.safetensors"))
        shutil.copy(tmp_path / "config.json", tmp_path / "other")
        with refused(words, "config.json"):
            Classifier(str(tmp_path / "other"), 3, 2, (56, 56), weights="pretrained")


def test_a_model_stored_under_the_published_names_of_its_layers_opens(tmp_path):
    source = saved(tmp_path)
    network = Classifier(str(tmp_path), 3, 2, (56, 56), architecture=look_up(str(tmp_path)))
    stored = {key: value for key, value in network.state_dict().items() if not key.startswith("backbone.")}
    stored |= {f"backbone.model.{key}": value for key, value in load_file(tmp_path / "model.safetensors").items()}
    network.load_state_dict(stored)
    torch.testing.assert_close(network.backbone.model.state_dict(), source.state_dict())


def test_bad_names_and_folders_are_refused_with_a_remedy(tmp_path):
    def refuses(name, *words, weights="pretrained"):
        with refused(*words):
            Classifier(str(name), 3, 2, (56, 56), weights=weights)

    refuses("owner/absent", "huggingface.co/owner/absent", "--backbone FOLDER")
    refuses(tmp_path / "absent", "neither a folder")
    refuses(tmp_path, "has no config.json")
    saved(tmp_path)
    refuses(tmp_path / "model.safetensors", "is a file", "--weights")
    refuses("resnet18", f'--backbone "{tmp_path}"', weights=str(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    refuses(tmp_path, "Cannot load", "model.safetensors")
    (tmp_path / "preprocessor_config.json").write_text("{")
    refuses(tmp_path, "Cannot load")
    edit(tmp_path / "config.json", model_type="bert")
    refuses(tmp_path, "'bert'", "dinov2")
    (tmp_path / "config.json").write_text("{")
    refuses(tmp_path, "config.json is not")


def test_code_in_a_repository_is_not_run(tmp_path):
    saved(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(tmp_path / "config.json", auto_map={"AutoModel": "own.Model", "AutoConfig": "own.Config"})
    assert "own." not in json.dumps(Classifier(str(tmp_path), 3, 2, (56, 56), weights="pretrained").config())
    edit(tmp_path / "config.json", model_type="own")
    with refused("never run"):
        Classifier(str(tmp_path), 3, 2, (56, 56), weights="pretrained")
    assert not (tmp_path / "ran").exists()


def stored_with(backbone="owner/model", **architecture):
    entry = {"_target_": "monai_dtsc.networks.Classifier", "backbone": backbone, "weights": "pretrained"}
    entry |= {"in_channels": 3, "out_channels": 2, "spatial_size": [28, 28]}
    usual = {"library": "timm", "name": "test_resnet", "arguments": {}, "channels": 3, "mean": MEAN, "std": STD}
    return build(entry | ({"architecture": usual | architecture} if architecture else {}), False, Path("model.json"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "without its architecture"),
        ({"backbone": "hf-hub:owner/model"}, "without its architecture"),
        ({"backbone": "."}, "without its architecture"),
        ({"name": "hf-hub:owner/model"}, "name"),
        ({"arguments": {"checkpoint_path": "weights.pt"}}, "checkpoint_path"),
        ({"arguments": {"download": True}}, "download"),
        ({"arguments": {"pretrained": True}}, "pretrained"),
        ({"arguments": {"pretrained_cfg": {"file": "weights.pt"}}}, "pretrained_cfg"),
        ({"library": "transformers", "name": "timm_wrapper"}, "'timm_wrapper'"),
        ({"library": "transformers", "name": "vit", "arguments": {"attn_implementation": "owner/kernel"}}, "attn_"),
    ],
)
def test_a_stored_model_cannot_name_anything_to_fetch_or_read(changes, words):
    with refused(words):
        stored_with(**changes)


def test_fields_that_all_transformers_models_share_are_ignored_in_a_stored_model():
    arguments = VIT | {"attn_implementation": "flash_attention_2", "auto_map": {"AutoModel": "own.Model"}}
    config = stored_with(library="transformers", name="vit", arguments=arguments).backbone.model.config
    assert config._attn_implementation == "sdpa" and not hasattr(config, "auto_map")


def test_a_run_is_tuned_and_exported_once_its_encoders_folder_is_gone(pictures, tmp_path):
    folder, keys = tmp_path / "private", {"dataset_dir": pictures, "method": "supervised", "max_steps": 2}
    source = saved(folder)
    first = train(tmp_path / "first", backbone=folder, **keys)
    shutil.rmtree(folder)
    assert f"learning rate of {TRANSFORMER_RATE:g}" in (first / "log.txt").read_text()

    second = tmp_path / "second"
    monai_dtsc.train("pneumonia", output_dir=second, weights=first, freeze="1 block", cross_fit=False, **keys)
    blocks = [f"backbone.model.encoder.layer.{number}.norm1.weight" for number in (0, 1)]
    assert [torch.equal(weights(first)[name], weights(second)[name]) for name in blocks] == [True, False]
    torch.testing.assert_close(
        weights(second)["backbone.model.embeddings.cls_token"], source.embeddings.cls_token, atol=1e-3, rtol=0
    )

    bundle = monai_dtsc.export(first, tmp_path / "bundle")  # this checks TorchScript and ONNX against the network
    assert not [file for file in bundle.rglob("*.*") if str(folder).encode() in file.read_bytes()]
    case = next(pictures.glob("down/*.png"))
    assert monai_dtsc.load_model(bundle).predict(case).equals(monai_dtsc.load_model(first).predict(case))
