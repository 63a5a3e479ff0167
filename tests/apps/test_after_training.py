"""Inference, explanations, the report, suggestions and export."""

import json
import re
import shutil
import zipfile

import nibabel
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from monai import bundle

import monai_dtsc
from monai_dtsc.apps.cli import main
from monai_dtsc.apps.suggest import choose
from tests.making import ROOT, class_folders, infer, metrics, refused, save, stripes, table, train, weights, with_table

COLUMNS = ["p_across", "p_down"]


def same_predictions(found, run):
    expected = table(run / "predictions.csv").set_index("image")
    found = found.set_index("image").loc[expected.index]
    assert np.allclose(found[COLUMNS].astype(float), expected[COLUMNS], atol=1e-5)
    assert all(list(found[name]) == list(expected[name]) for name in ("prediction", "label", "review"))


def test_inference_on_the_test_cases_repeats_the_run(run, pictures, tmp_path):
    listed = table(run / "predictions.csv")[["image", "label"]]
    listed.assign(image=f"{pictures}/" + listed["image"], site=["A", "b", "a"] * 8).to_csv(
        tmp_path / "cases.csv", index=False
    )
    found = infer(tmp_path / "out", model_dir=run, dataset_dir=tmp_path / "cases.csv", breakdown="site")
    same_predictions(found.assign(image=found["image"].str.extract(r"(\w+/\d+\.png)")[0]), run)
    scores = metrics(tmp_path / "out")["test"]
    assert scores["auc"] == pytest.approx(metrics(run)["test"]["auc"])
    assert {site: part["cases"] for site, part in scores["by"]["site"].items()} == {"A": 16, "b": 8}


def test_a_case_gives_the_same_alone_and_in_a_folder(run, pictures):
    model = monai_dtsc.load_model(run)
    together = model.predict(pictures)
    same_predictions(together, run)
    assert np.allclose(model.predict(pictures / "across" / "001.png")[COLUMNS], together[COLUMNS][:1], atol=1e-5)


def test_an_unreadable_file_gets_a_row_and_an_error_and_a_strange_one_a_flag(run, tmp_path):
    save(tmp_path / "new" / "a.png", stripes(500))
    save(tmp_path / "new" / "c.png", np.tri(32, dtype="u1") * 255)
    (tmp_path / "new" / "b.png").write_text("broken")
    with refused("b.png"):
        infer(tmp_path / "out", model_dir=run, dataset_dir=tmp_path / "new", explain=5)
    rows = table(tmp_path / "out" / "predictions.csv")
    assert list(rows["prediction"][:2]) == ["across", ""] and "cannot be read" in rows["error"][1]
    assert list(rows["unlike_training"]) == ["False", "", "True"] and not (tmp_path / "out" / "metrics.json").exists()
    assert (tmp_path / "out" / "explanations.html").read_text().count("<img") == 2 * 6


def test_inference_never_writes_over_a_run(run, pictures):
    with refused("never overwritten"):
        infer(run, model_dir=run, dataset_dir=pictures)


def test_report_is_offline_and_its_shareable_copy_holds_no_case(tmp_path, pictures):
    run = train(tmp_path / "run", dataset_dir=pictures)
    assert main(["report", str(run), str(tmp_path / "safe.html")]) == 0
    full, safe = (run / "report.html").read_text(), (tmp_path / "safe.html").read_text()
    assert "<img" in full and ".png" in full and not re.search(r'(src|href)="(?!data:|#)', full)
    assert safe.count("<svg") == full.count("<svg") >= 6
    assert not any(text in safe for text in ("<img", "data:image", ".png", str(pictures), str(tmp_path)))
    assert (
        "<img" not in (train(tmp_path / "b", dataset_dir=pictures, shareable_report=True) / "report.html").read_text()
    )


def test_suggestions_are_doubtful_and_diverse():
    features = np.repeat(np.eye(4), 10, axis=0) + np.random.default_rng(0).normal(0, 0.01, (40, 4))
    doubt = np.tile([0.9, 0.9, 0.9, 0.9, 0.9, 0, 0, 0, 0, 0], 4) + np.repeat([0.05, 0, 0, 0], 10)
    chosen = choose(doubt, features, np.arange(40), 4)
    assert sorted(chosen // 10) == [0, 1, 2, 3] and doubt[chosen].min() > 0.8


def test_filled_in_suggestions_add_labels_and_keep_the_split(run, pictures, tmp_path):
    arguments = ["suggest", str(run), "--count", "10", "--out", str(tmp_path / "next.csv")]
    assert (main(arguments), main(arguments)) == (0, 1)
    rows = table(tmp_path / "next.csv")
    assert rows["image"].nunique() == 10 and rows["image"].str.startswith("unlabeled/").all()
    rows.assign(label=["Down"] * 7 + [""] * 3).to_csv(tmp_path / "next.csv", sep=";", index=False)
    train(tmp_path / "second", dataset_dir=pictures, val_size=0.3, more_labels=tmp_path / "next.csv")
    with refused("--more_labels"):
        train(tmp_path / "third", dataset_dir=pictures, labels=tmp_path / "next.csv")
    before, after = table(run / "split.csv"), table(tmp_path / "second" / "split.csv")
    assert list(before["split"]) == list(after["split"]) and after["labeled"].sum() == before["labeled"].sum() + 7


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    parent = tmp_path_factory.mktemp("zoo")
    assert main(["export", str(run), str(parent / "first")]) == 0
    assert main(["export", str(run), str(parent / "first")]) == 1
    return (parent / "first").rename(parent / "moved")


def test_exported_bundle_predicts_as_its_run_in_every_form(exported, run, pictures, tmp_path):
    same_predictions(infer(tmp_path, str(exported / "configs" / "inference.json"), dataset_dir=pictures), run)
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
        bundle.verify_net_in_out("network_def", meta, file, device="cpu")
        assert bundle.create_workflow(config_file=file, workflow_type=kind).check_properties() == []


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
    assert table(run / "predictions.csv")["leaky"].all() and metrics(run)["leaky"]
    assert all(
        "LEAKY" in (run / name).read_text()
        for name in ("report.html", "log.txt", "zoo/docs/README.md", "zoo/configs/metadata.json")
    )


@pytest.mark.parametrize("findings", [False, True])
def test_label_spreading_labels_the_unlabelled_cases_without_the_test_labels(findings, tmp_path):
    def spread(name, wrong):
        sides = ["test" if n < 10 else "val" if n < 20 else "train" for n in range(80)]
        names = [["across", "down|striped" if findings else "down"][(n + (wrong and n < 10)) % 2] for n in range(80)]
        rows = "".join(f"{n:03d}.png,{names[n] * (n < 40)},{sides[n]}\n" for n in range(80))
        data = with_table(tmp_path / f"{name}-data", "image,label,split\n" + rows, 80)
        for n in range(1, 80, 2):  # untrained features tell brightness, and little else
            save(data / f"{n:03d}.png", ((stripes(n, True) / 255) ** 4 * 255).astype("u1"))
        words = ["label_spreading", str(data), "--output_dir", str(tmp_path / name), "--backbone", "small"]
        assert main([*words, "--image_size", "32"]) == 0 and main(words) == 1  # never overwritten
        return table(tmp_path / name / "predictions.csv")

    right, wrong = spread("right", False), spread("wrong", True)
    assert list(right["p_down"]) == list(wrong["p_down"]) and len(right) == 60
    assert ((right["p_down"] > 0.5) == (right["image"].str[:3].astype(int) % 2 == 1)).mean() > 0.9
    assert metrics(tmp_path / "right")["test"]["auc"] > 0.9 > metrics(tmp_path / "wrong")["test"]["auc"]
