"""What 0.3.0 (commit aa9a15f) wrote for the data made here, less its pages, logs, ONNX and TorchScript files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import monai_dtsc
from monai_dtsc.apps.cli import main
from monai_dtsc.apps.scaffold import read_bundle
from monai_dtsc.errors import InputError
from tests.making import class_folders, infer, metrics, refused, table, train, weights, with_table

NETWORK = {"_target_": "DenseNet", "spatial_dims": 2, "in_channels": 1, "out_channels": "$len(@job.classes)"}
NETWORK |= {"block_config": [1], "init_features": 4, "growth_rate": 4}
KEYS = {"dataset_dir": "data", "amp": False, "network_def": NETWORK, "max_steps": 12, "learning_rate": 0.02}
KEYS |= {"label_fraction": 0.5}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("release_0_3_0.zip"))
    class_folders(Path("data"), {"across": 40, "down": 40, "unlabeled": 48})


def assert_same(found, file):
    expected = table(file)
    for column in expected.columns:
        if column.startswith("p_"):
            assert np.allclose(found[column], expected[column], atol=1e-4)
        else:
            assert list(found[column]) == list(expected[column]), column


def assert_same_weights(run, method):
    torch.testing.assert_close(weights(run), torch.load("weights.pt", weights_only=True)[method], atol=2e-3, rtol=1e-2)


def test_runs_predict_and_flag_as_they_did():
    assert_same(monai_dtsc.load_model("run").predict("data"), "run.csv")
    labels = ["across", "down|striped", "across|striped", "down"]
    rows = "".join(f"{n:03d}.png,{labels[n % 4]},p{n // 2}\n" for n in range(120))
    with_table(Path("findings"), "image,label,patient\n" + rows, 120)
    assert_same(monai_dtsc.load_model("multi_label").predict("findings"), "multi_label.csv")


def test_a_run_is_reported_suggested_from_and_exported_with_the_rate_that_it_used():
    assert main(["report", "run", "shared.html"]) == 0 and len(monai_dtsc.suggest("run", 5)) == 5
    assert_same(monai_dtsc.load_model(monai_dtsc.export("run", "again")).predict("data"), "run.csv")
    assert read_bundle("again")["presets"]["finetune"]["learning_rate"] == 0.03


def test_a_run_knows_the_cases_that_it_has_seen():
    infer(Path("out"), model_dir="run", dataset_dir="data")
    assert metrics(Path("out"))["test"]["cases"] == metrics(Path("run"))["test"]["cases"] == 16


def test_keys_that_need_held_out_scores_are_refused():
    with pytest.raises(InputError, match="Train it again"):
        monai_dtsc.load_model("run").predict("data", positive="down", sensitivity=0.9)


def test_an_export_predicts_as_it_did_and_its_configs_work_once_upgraded():
    assert_same(monai_dtsc.load_model("exported").predict("data"), "run.csv")
    with refused("monai-dtsc upgrade", "exported"):
        infer(Path("out"), "exported/configs/inference.json", dataset_dir="data")
    assert main(["upgrade", "exported"]) == 0
    assert_same(infer(Path("out"), "exported/configs/inference.json", dataset_dir="data"), "run.csv")
    tuned = train(Path("tuned"), config_file="exported/configs/train.json", dataset_dir="data", learning_rate=1e-9)
    name = "features.conv0.weight"
    torch.testing.assert_close(weights(tuned)[name], weights(Path("run"))[name])


@pytest.mark.parametrize(("folder", "name"), [("bundle", "pneumonia"), ("mrnet", "mrnet")])
def test_an_upgraded_bundle_is_todays(folder, name):
    before = Path(folder, "train.json").read_text()
    assert main(["upgrade", folder]) == 0 and main(["upgrade", folder]) == 0
    assert Path(folder, "train.json.format1").read_text() == before
    assert main(["init", name, "fresh"]) == 0
    for file in ("train.json", "inference.json"):
        assert json.loads(Path(folder, file).read_text()) == json.loads(Path("fresh", file).read_text())


def test_upgrading_keeps_the_users_own_changes():
    config = json.loads(Path("bundle/train.json").read_text())
    config["presets"]["quick"]["max_steps"] = 77
    config["optimizer"] = {
        "_target_": "torch.optim.SGD",
        "params": "$@network.parameters()",
        "lr": "$@job.settings.learning_rate",
    }
    Path("bundle/train.json").write_text(json.dumps(config))
    assert main(["upgrade", "bundle"]) == 0
    upgraded = json.loads(Path("bundle/train.json").read_text())
    assert upgraded["presets"]["quick"] == {"max_steps": 77}
    assert upgraded["optimizer"] == config["optimizer"] | {"lr": "$@settings.learning_rate"}


@pytest.mark.parametrize("method", ["supervised", "dtsc", "noteacher"])
def test_the_same_seeds_give_the_same_weights(method):
    with refused("monai-dtsc upgrade", "bundle"):
        train(Path("new"), config_file="bundle/train.json", **KEYS)
    assert main(["upgrade", "bundle"]) == 0
    assert_same_weights(
        train(Path("new"), config_file="bundle/train.json", method=method, halve_val=False, **KEYS), method
    )


def test_an_unfinished_run_ends_with_the_weights_that_it_would_have():
    keys = KEYS | {"method": "dtsc_plus", "method_args": {"pool_size": 16}, "cross_fit": None}
    assert_same_weights(train(Path("unfinished"), **keys), "dtsc_plus")
    assert "Resuming after step 8" in Path("unfinished/log.txt").read_text()


def test_a_study_takes_more_seeds_and_scores_its_test_split(launched):
    before = table("study/results.csv")
    keys = {"dataset_dir": "data", "output_dir": "study"}
    assert list(monai_dtsc.compare("study.yaml", **keys)["auc"]) == pytest.approx(list(before["auc"])) and not launched
    after = monai_dtsc.compare("study.yaml", seeds=[0, 1], test=True, **keys)
    assert len(launched) == 2 and list(after["runs"]) == [2, 2]
    sides = [pd.read_csv(file)["split"].tolist() for file in Path("study").glob("runs/*/split.csv")]
    assert len(sides) == 4 and all(each == sides[0] for each in sides)
