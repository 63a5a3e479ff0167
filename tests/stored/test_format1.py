"""What releases wrote for the data made here, but for ONNX and TorchScript.

format1.zip is from 0.1.0 (commit fdc42e8), and plus_0_2_0.zip from 0.2.0 (commit 1031a0d).
"""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from monai_dtsc import load_model
from monai_dtsc.apps.cli import main
from monai_dtsc.apps.scaffold import read_bundle
from tests.making import class_folders, infer, table, train

KEYS = {
    "dataset_dir": "data",
    "network_def": {"_target_": "tests.making.small_network", "classes": 2},
    "amp": False,
    "max_steps": 10,
    "method_args": {"pool_size": 16, "bank_size": 16},
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("format1.zip"))
    class_folders(Path("data"), {"across": 12, "down": 12, "unlabeled": 24})
    return table("finished/predictions.csv").set_index("image")["p_down"]


def same(predictions, stored):
    assert list(predictions.set_index("image")["p_down"][stored.index]) == pytest.approx(list(stored), abs=1e-3)


def test_a_run_and_an_exported_bundle_predict_as_they_did(stored):
    same(load_model("finished", trust_code=True).predict("data"), stored)
    assert main(["upgrade", "exported"]) == 0
    same(infer(Path("out"), "exported/configs/inference.json", dataset_dir="data"), stored)
    assert main(["report", "finished", "shared.html"]) == 0
    for words in (["suggest", "finished"], ["export", "finished", "again"]):
        assert (main(words), main([*words, "--trust_code"])) == (1, 0)


@pytest.mark.parametrize("config_file", ["bundle/train.json", None], ids=["its own bundle", "today's bundle"])
def test_an_unfinished_run_resumes_to_the_same_end(stored, config_file):
    assert main(["upgrade", "bundle"]) == 0
    same(table(train(Path("unfinished"), config_file=config_file, **KEYS) / "predictions.csv"), stored)


def test_a_study_goes_on_with_the_defaults_that_it_began_with(stored, launched):
    words = "compare --dataset_dir data --output_dir study --seeds 0 --backbone small --image_size 32 --max_steps 2"
    with patch("monai_dtsc.apps.study.runner.read_bundle", lambda _: read_bundle("bundle")):
        assert main(words.split()) == 0
    assert main([*words.split(), "--bundle", "pneumonia", "--test"]) == 0
    assert list(table("study/test.csv")["method"]) == ["supervised", "dtsc"]


@pytest.mark.parametrize("config_file", ["bundle/train.json", None], ids=["its own bundle", "today's bundle"])
def test_an_unfinished_dtsc_plus_run_resumes_to_the_same_end(tmp_path, monkeypatch, config_file):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("plus_0_2_0.zip"))
    assert main(["upgrade", "bundle"]) == 0
    class_folders(Path("data"), {"across": 12, "down": 12, "unlabeled": 24})
    keys = KEYS | {"method": "dtsc_plus", "method_args": {"pool_size": 16}}
    resumed = table(train(Path("unfinished"), config_file=config_file, **keys) / "predictions.csv")
    same(resumed, table("finished/predictions.csv").set_index("image")["p_down"])
