"""`--tracking mlflow`, against a store on disk."""

import json
import shutil

import pytest
from mlflow import MlflowClient
from monai.utils import path_to_sqlite_uri

import monai_dtsc
from tests.apps.test_resume import identical, interrupt
from tests.making import TINY, infer, metrics, refused, save, stripes, train


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Making one takes seconds, so the tests copy this."""
    path = tmp_path_factory.mktemp("store") / "mlruns.db"
    MlflowClient(path_to_sqlite_uri(path)).search_experiments()
    return path


def with_store(folder, store):
    folder.mkdir(parents=True)
    shutil.copy(store, folder)
    return folder


def only_run(folder, experiment="monai_experiment"):
    """The store's one run, and each of its curves as (step, value)."""
    client = MlflowClient(path_to_sqlite_uri(folder / "mlruns.db"))
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert client.get_experiment(run.info.experiment_id).name == experiment
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return run, {name: sorted((each.step, each.value) for each in history) for name, history in histories.items()}


def test_a_resumed_run_logs_each_loss_and_score_once(pictures, empty_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = with_store(tmp_path / "runs" / "pneumonia-dtsc", empty_store)
    keys = {"dataset_dir": pictures, "safeguard": True, "tracking": "mlflow"}
    interrupt(folder, 2, **keys)
    early = (folder / "checkpoint.pt").read_bytes()
    interrupt(folder, 4, **keys)
    assert only_run(folder)[0].info.status == "KILLED"
    (folder / "checkpoint.pt").write_bytes(early)  # as after a crash, two steps are trained again
    train(None, **keys)

    (run, curves), history = only_run(folder), json.loads((folder / "run.json").read_text())["history"]
    assert (run.info.status, run.info.run_name, run.data.params["method"]) == ("FINISHED", "pneumonia-dtsc", "dtsc")
    for term in ("supervised", "contrastive", "al_c"):
        assert curves[f"loss/{term}"] == [(row["step"], row[term]) for row in history["losses"] if term in row]
    for name, key in (("teacher", "teacher"), ("labels alone, averaged", "labels_alone_averaged")):
        assert curves[f"val_auc/{key}"] == [(row["step"], row["auc"][name]) for row in history["validation"]]
    assert [len(curves[name]) for name in ("loss/supervised", "val_auc/student")] == [6, 2]
    assert curves["test/auc"] == [(0, metrics(folder)["test"]["auc"])]
    assert all("/" in name for name in curves) and "Step 6 of 6" in (folder / "log.txt").read_text()
    identical(folder, train(tmp_path / "untracked", dataset_dir=pictures, safeguard=True))


def test_folds_log_to_the_one_run_and_tracking_may_begin_at_a_resume(pictures, empty_store, tmp_path):
    folder, store = tmp_path / "run", with_store(tmp_path / "store", empty_store)
    keys = {"dataset_dir": pictures, "cross_fit": True, "max_steps": 3, "method": "supervised"}
    interrupt(folder, 1, **keys)
    names = {"tracking_uri": path_to_sqlite_uri(store / "mlruns.db"), "experiment_name": 2024, "run_name": "first"}
    monai_dtsc.train("pneumonia", output_dir=folder, tracking="mlflow", **TINY | keys | names)
    run, curves = only_run(store, "2024")
    assert [len(curves[f"{stage}loss/supervised"]) for stage in ("fold0/", "fold1/", "")] == [2, 3, 3]
    assert curves["val/auc"] == [(0, metrics(folder)["val"]["auc"])]
    assert (run.info.run_name, run.data.tags["cross_validated"]) == ("first", "True")


def test_inference_logs_its_scores(run, empty_store, tmp_path):
    for seed in range(900, 906):
        save(tmp_path / "new" / ("across", "down")[seed % 2] / f"{seed}.png", stripes(seed, seed % 2))
    folder, keys = with_store(tmp_path / "out", empty_store), {"model_dir": run, "dataset_dir": tmp_path / "new"}
    assert len(infer(folder, tracking="mlflow", **keys)) == 6
    logged, curves = only_run(folder)
    assert logged.info.status == "FINISHED" and curves["test/accuracy"] == [(0, metrics(folder)["test"]["accuracy"])]
    with refused("inside dataset_dir"):
        infer(tmp_path / "new" / "out", tracking="mlflow", **keys)
    assert not (tmp_path / "new" / "out").exists()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tracking": "mlflow", "max_epoch": 1}, "'max_epochs'"),
        ({"tracking": "mlflow", "experiment_nam": "a"}, "'experiment_name'"),
        ({"run_name": "a"}, "--tracking mlflow"),
        ({"tracking_uri": "sqlite:///a.db"}, "--tracking mlflow"),
    ],
)
def test_mistyped_keys_are_caught_before_anything_is_written(keys, words, tmp_path):
    with refused(words):
        train(tmp_path / "run", **keys)
    assert not (tmp_path / "run").exists()


def test_a_missing_tool_is_named(tmp_path, monkeypatch):
    with refused("'mlflow'"):
        monai_dtsc.train(output_dir=tmp_path, tracking="mlfow")
    monkeypatch.setattr("monai_dtsc.bundle_config.find_spec", lambda name: None)
    with refused("pip install mlflow"):
        train(tmp_path, tracking="mlflow")
