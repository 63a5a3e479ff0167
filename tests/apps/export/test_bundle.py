"""An exported bundle where our package is installed."""

import json
import shutil
import zipfile

import nibabel
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from monai import bundle
from monai.data import load_net_with_metadata

import monai_dtsc
from monai_dtsc.apps.cli import main
from monai_dtsc.apps.scaffold import bundle_names
from tests.apps.export.card import run_card_example
from tests.making import (
    COLUMNS,
    ROOT,
    class_folders,
    infer,
    metrics,
    same_predictions,
    table,
    train,
    weights,
    with_table,
)


def test_exported_bundle_predicts_as_its_run_in_every_form(exported, run, pictures, tmp_path):
    same_predictions(infer(tmp_path, str(exported / "configs" / "inference.json"), dataset_dir=pictures), run)
    assert metrics(tmp_path)["test"]["cases"] == 120
    expected, preprocess = table(run / "predictions.csv"), monai_dtsc.load_model(exported).preprocess
    batch = torch.stack([preprocess(pictures / image) for image in expected["image"]])
    session = onnxruntime.InferenceSession(exported / "models" / "model.onnx")
    for network in (
        bundle.load("moved", bundle_dir=exported.parent).eval(),
        torch.jit.load(exported / "models" / "model.ts"),
        lambda images: torch.tensor(session.run(None, {"image": images.numpy()})[0]),
    ):
        assert np.allclose(network(batch).softmax(dim=1).detach(), expected[COLUMNS], atol=1e-4)


def test_exported_bundle_passes_monais_checks(exported):
    meta = str(exported / "configs" / "metadata.json")
    for name, kind in (("train", "train"), ("inference", "infer")):
        file = str(exported / "configs" / f"{name}.json")
        bundle.verify_net_in_out("network_def", meta, file, device="cpu", bundle_root=str(exported))
        assert bundle.create_workflow(config_file=file, workflow_type=kind).check_properties() == []


def test_torchscript_holds_the_configs_and_the_zoo_can_write_it_again(exported, tmp_path):
    _, metadata, files = load_net_with_metadata(str(exported / "models" / "model.ts"), None, ["inference.json"])
    assert metadata == json.loads((exported / "configs" / "metadata.json").read_text())
    assert json.loads(files["inference.json"]) == json.loads((exported / "configs" / "inference.json").read_text())
    assert "monai-dtsc" not in metadata["required_packages_version"]
    bundle.ckpt_export(
        "network_def",
        str(tmp_path / "again.ts"),
        str(exported / "models" / "model.pt"),
        str(exported / "configs" / "metadata.json"),
        str(exported / "configs" / "inference.json"),
        bundle_root=str(exported),
    )
    torch.testing.assert_close(
        dict(torch.jit.load(tmp_path / "again.ts").state_dict()), dict(weights(exported / "models"))
    )


def test_every_shipped_metadata_file_says_what_the_network_takes_and_gives():
    for name in bundle_names():
        form = json.loads((ROOT / "bundles" / name / "metadata.json").read_text())["network_data_format"]
        image, pred = form["inputs"]["image"], form["outputs"]["pred"]
        assert image["num_channels"] == (3 if name == "isic" else 1) and len(image["spatial_shape"]) in (2, 3)
        assert pred["num_channels"] == len(pred["channel_def"]) > 1


def test_exported_bundle_holds_nothing_of_the_site(exported, pictures, run):
    for path in filter(lambda path: path.is_file(), exported.rglob("*")):
        archive = zipfile.ZipFile(path) if zipfile.is_zipfile(path) else None
        content = b"".join(map(archive.read, archive.namelist())) if archive else path.read_bytes()
        for text in (str(pictures.parent), str(ROOT), "site-packages", "001.png"):
            assert text.encode() not in content, (path, text)
    assert sorted(path.name for path in (exported / "models").iterdir()) == [
        "calibration.json",
        "model.json",
        "model.onnx",
        "model.pt",
        "model.ts",
        "novelty.pt",
        "serve.onnx",
    ]


def test_exported_bundle_is_fine_tuned_on_other_classes(exported, tmp_path):
    data = class_folders(tmp_path / "data", {"x": 5, "y": 5, "z": 5})
    train(tmp_path / "run", config_file=str(exported / "configs" / "train.json"), dataset_dir=data, learning_rate=1e-8)
    torch.testing.assert_close(
        weights(tmp_path / "run")["backbone.0.weight"], weights(exported / "models")["backbone.0.weight"]
    )
    assert list(monai_dtsc.load_model(tmp_path / "run").predict(data).columns[2:5]) == ["p_x", "p_y", "p_z"]


@pytest.mark.parametrize("findings", [False, True])
def test_names_stay_text(findings, tmp_path):
    names = ["<script>", "=1+1", "$x", "@y", "%z", "$import os", "$\\frac$"]
    labels = [names[k % 7] + ("|@y" if findings and k % 2 else "") for k in range(70)]
    data = with_table(
        tmp_path / "data",
        pd.DataFrame({"image": [f"{k:03d}" for k in range(70)], "label": labels}).to_csv(index=False),
        70,
    )
    run = train(tmp_path / "run", dataset_dir=data, val_size=0.5, test_size=0.1)
    assert main(["export", str(run), str(tmp_path / "zoo")]) == 0
    shutil.copy(data / "000.png", tmp_path / "=<b>.png")
    rows = infer(
        tmp_path / "out",
        str(tmp_path / "zoo" / "configs" / "inference.json"),
        dataset_dir=tmp_path / "=<b>.png",
        explain=1,
    )
    assert list(rows["image"]) == ["'=<b>.png"] and [name[2:] for name in rows.columns[2:9]] == sorted(names)
    assert not table(run / "predictions.csv")["label"].str.match("[=@]").any()
    for page in (run / "report.html", tmp_path / "zoo" / "docs" / "README.md", tmp_path / "out" / "explanations.html"):
        assert "<script>" not in page.read_text() and "=<b>" not in page.read_text() and "&lt;" in page.read_text()
    example = run_card_example(tmp_path / "zoo", data / "000.png")
    predicted = ("|".join(example["prediction"]) or "No Finding") if findings else example["prediction"]
    assert example["classes"] == sorted(names) and predicted == rows["prediction"][0].removeprefix("'")
    assert json.loads((tmp_path / "zoo" / "models" / "model.json").read_text())["classes"] == sorted(names)


def test_a_leaky_3d_run_is_marked_everywhere_and_exports(tmp_path):
    rows = ["image,label,patient,split"]
    for k in range(8):
        nibabel.save(nibabel.Nifti1Image(np.random.default_rng(k).random((9, 9, 5)), np.eye(4)), tmp_path / f"{k}.nii")
        rows.append(f"{k}.nii,{k % 2},p{k % 6},{'test' if k > 5 else 'train'}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    run = train(
        tmp_path.with_name("leaky"), "alzheimer", dataset_dir=tmp_path, allow_leaks=True, image_size=[16, 16, 4]
    )
    assert main(["export", str(run), str(run / "zoo")]) == 0
    ours = monai_dtsc.load_model(run).predict(tmp_path / "0.nii")[["p_0", "p_1"]]
    assert np.allclose(run_card_example(run / "zoo", tmp_path / "0.nii")["probabilities"], ours, atol=0.002)
    assert table(run / "predictions.csv")["leaky"].all() and metrics(run)["leaky"]
    assert all(
        "LEAKY" in (run / name).read_text()
        for name in ("report.html", "log.txt", "zoo/docs/README.md", "zoo/configs/metadata.json")
    )
