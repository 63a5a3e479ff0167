import filecmp
import json
import subprocess

import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow
from sklearn.metrics import accuracy_score, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_dtsc import load_model
from monai_dtsc.apps.cli import main
from monai_dtsc.apps.scaffold import bundle_names
from monai_dtsc.methods import METHODS, create_method
from tests.making import ROOT, class_folders, command, config, dicom, metrics, refused, stripes, table, train, weights


def test_a_run_learns_and_its_metrics_match_its_predictions(run):
    scores, predictions, split = metrics(run), table(run / "predictions.csv"), table(run / "split.csv")
    assert scores["test"]["auc"] == pytest.approx(roc_auc_score(predictions["label"] == "down", predictions["p_down"]))
    assert scores["test"]["accuracy"] == accuracy_score(predictions["label"], predictions["prediction"]) > 0.8
    assert set(predictions["image"]) == set(split["image"][split["split"] == "test"]) and len(split) == 250
    assert split["labeled"].sum() == 120 and scores["rows_per_second"] > 0 and scores["calibrated"]


def test_each_loss_term_is_in_the_log_and_in_tensorboard(run):
    board = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"]
    for term in ("supervised", "contrastive", "al_c", "rl_c"):
        assert f"loss/{term}" in board and term in (run / "log.txt").read_text()


def test_demonstration_data_is_named_as_such(tmp_path, monkeypatch):
    monkeypatch.setattr("monai_dtsc.data.demo.PATIENTS", 30)
    train(tmp_path, "alzheimer", image_size=16)
    assert metrics(tmp_path)["demonstration"] and load_model(tmp_path).description.demonstration
    assert all("demonstration data" in (tmp_path / name).read_text() for name in ("log.txt", "report.html"))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"max_epoch": 3}, ["'max_epoch'", "'max_epochs'"]),
        ({"train#datset": 3}, ["train#datset"]),
        ({"dataset_dir": "/no/such/folder"}, ["/no/such/folder"]),
        ({"dataset_dir": ""}, ["dataset_dir", "empty"]),
        ({"method": "dstc"}, ["'dstc'"]),
        ({"method_args#lamda_r": 0}, ["'lambda_r'"]),
        ({"method_args#lambda_r": "much"}, ["lambda_r", "'much'"]),
        ({"preset": "fast"}, ["'fast'"]),
        ({"backbone": "resnet81"}, ["'resnet81'"]),
        ({"label_fraction": 10}, ["label_fraction"]),
        ({"weights": "missing.pt"}, ["missing.pt"]),
        ({"device": "cuda:9"}, ["cuda:9"]),
        ({"breakdown": "site"}, ["'site'"]),
    ],
)
def test_bad_keys_stop_before_anything_is_written(keys, words, pictures, tmp_path):
    with refused(*words):
        train(tmp_path / "run", **{"dataset_dir": pictures, **keys})
    assert not (tmp_path / "run").exists()


def test_the_command_prints_a_short_error(tmp_path):
    result = subprocess.run(command(tmp_path, max_epoch=3), capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.strip().endswith("Error: Unknown key 'max_epoch'. Did you mean 'max_epochs'?")


def test_keys_mean_what_they_say(pictures, tmp_path):
    assert create_method("dtsc", {"predictor": "false"}, unlabeled_loader=[]).predictor is False
    (tmp_path / "scans #1").symlink_to(pictures)
    train(tmp_path / "run", dataset_dir=tmp_path / "scans #1", amp="false", max_steps="null", max_epochs=2)
    assert "in float32" in (tmp_path / "run" / "log.txt").read_text()
    assert metrics(tmp_path / "run")["steps"] == 2 * -(-(84 + 130) // 12)


@pytest.mark.parametrize("count", [2, 5])
def test_a_few_cases_that_are_all_labelled_train(count, tmp_path):
    train(tmp_path / "run", dataset_dir=class_folders(tmp_path / "data", {"a": count, "b": count}))
    assert metrics(tmp_path / "run")["test"]["cases"] == 2
    assert "not calibrated" in (tmp_path / "run" / "report.html").read_text()
    assert table(tmp_path / "run" / "predictions.csv")["review"].all()


def test_a_model_that_predicts_one_class_says_so(pictures, tmp_path):
    train(tmp_path, dataset_dir=pictures, learning_rate=1e-9, max_steps=1)
    assert "predicts one class" in "".join((tmp_path / "log.txt").read_text().splitlines()[-3:])
    assert "predicts one class" in (tmp_path / "report.html").read_text()


def test_test_cases_inform_nothing(tmp_path):
    data = class_folders(
        tmp_path / "data", {"train/a": 8, "train/b": 8, "val/a": 16, "val/b": 16, "test/a": 4, "test/b": 4}
    )
    first = weights(train(tmp_path / "first", dataset_dir=data))
    for file in list((data / "test" / "a").iterdir())[:3]:
        file.rename(data / "test" / "b" / file.name)
    torch.testing.assert_close(weights(train(tmp_path / "second", dataset_dir=data)), first, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_from_the_bundle_on_3d_scans_with_findings(method, tmp_path):
    """MRNet's layout."""
    random = np.random.default_rng(0)
    for side, exams in (("train", range(10)), ("valid", range(10, 14))):
        for plane in ("axial", "sagittal"):
            (tmp_path / "data" / side / plane).mkdir(parents=True)
            for exam in exams:
                np.save(
                    tmp_path / "data" / side / plane / f"{exam:04d}.npy",
                    random.integers(255, size=(4 + exam % 4, 16, 16), dtype="u1"),
                )
        for place, finding in enumerate(("abnormal", "acl", "meniscus")):
            (tmp_path / "data" / f"{side}-{finding}.csv").write_text(
                "".join(f"{exam:04d},{exam >> place & 1}\n" for exam in exams)
            )
    keys = {"dataset_dir": tmp_path / "data", "method": method, "image_size": [16, 16, 6], "max_steps": 2}
    if not METHODS[method].takes_findings:
        with refused("multi-label"):
            train(tmp_path / "run", "mrnet", **keys)
        return
    predictions = table(train(tmp_path / "run", "mrnet", **keys) / "predictions.csv")
    assert list(predictions["image"]) == [f"valid/sagittal/{exam:04d}.npy" for exam in range(10, 14)]
    assert list(predictions["label"]) == ["acl", "abnormal|acl", "meniscus", "abnormal|meniscus"]


def test_rsna_layout_with_the_papers_settings(tmp_path):
    rows = ["ID,Label"]
    for k in range(24):
        folder = tmp_path / "data" / ("stage_2_train" if k < 20 else "stage_2_test")
        dicom(
            folder / f"ID_{k:09x}.dcm",
            stripes(k).astype("u2"),
            Modality="CT",
            PatientID=f"ID_{k // 2}",
            ImagePositionPatient=[0, 0, k],
        )
        rows += [f"ID_{k:09x}_{name},{k >> place & 1}" for place, name in enumerate(("epidural", "any")) if k < 20]
    (tmp_path / "data" / "stage_2_train.csv").write_text("\n".join([*rows, rows[1]]))
    (tmp_path / "data" / "stage_2_sample_submission.csv").write_text("ID,Label\nID_000000015_any,0.5")
    train(tmp_path / "run", "rsna_ct", dataset_dir=tmp_path / "data", preset="paper", method="mean_teacher")
    scores = metrics(tmp_path / "run")
    assert (
        scores["classes"] == ["any", "epidural"]
        and scores["counts"]["unlabeled_train"] == 4
        and scores["patients_verified"]
    )


def test_early_stopping_and_plateau(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr("monai_dtsc.tasks.key_metric.mean_auc", lambda *_: 0.7)
    keys = {
        "dataset_dir": str(pictures),
        "output_dir": str(tmp_path),
        "backbone": "small",
        "image_size": 16,
        "cosine": False,
    }
    workflow = ConfigWorkflow(config(), **keys, max_steps=20, validations=10, patience=3, plateau=2, learning_rate=0.5)
    workflow.initialize()
    workflow.run()
    assert metrics(tmp_path)["steps"] == 8
    assert workflow.trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.05)


def test_max_minutes_becomes_steps_that_repeat_the_run(pictures, tmp_path):
    train(tmp_path / "timed", dataset_dir=pictures, max_minutes=0.3, max_steps=None, image_size=96)
    steps = json.loads((tmp_path / "timed" / "run.json").read_text())["steps"]
    assert steps == metrics(tmp_path / "timed")["steps"] >= 5
    train(tmp_path / "again", dataset_dir=pictures, max_steps=steps, image_size=96)
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "timed"), rtol=0, atol=0)


def test_max_minutes_leaves_time_for_acpls_rounds(pictures, tmp_path):
    train(tmp_path, dataset_dir=pictures, method="acpl", max_minutes=0.3, max_steps=None)
    assert metrics(tmp_path)["steps"] > 20 and "pseudo_label" in (tmp_path / "log.txt").read_text()


def test_a_network_of_the_users_own_trains_and_loads(pictures, tmp_path):
    network = {
        "_target_": "DenseNet",
        "spatial_dims": 2,
        "in_channels": 1,
        "out_channels": "$len(@job.classes)",
        "block_config": [1],
    }
    train(tmp_path, dataset_dir=pictures, network_def=network)
    assert type(load_model(tmp_path).network).__name__ == "DenseNet"


@pytest.mark.parametrize("name", bundle_names())
def test_bundles_in_the_checkout_are_what_init_writes(name, tmp_path):
    assert main(["init", name, str(tmp_path)]) == 0
    files = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
    assert filecmp.cmpfiles(tmp_path, ROOT / "bundles" / name, files, shallow=False)[0] == files
    assert main(["init", name, str(tmp_path)]) == 1


def test_check_shows_the_data_and_a_contact_sheet(pictures, tmp_path, capsys):
    assert (
        main(
            [
                "check",
                str(pictures),
                "--sheet",
                str(tmp_path / "sheet.png"),
                "--bundle",
                "isic",
                "--label_fraction",
                "0.5",
            ]
        )
        == 0
    )
    assert (
        "60 labelled and 190 unlabelled" in capsys.readouterr().out and (tmp_path / "sheet.png").stat().st_size > 10_000
    )
    assert main(["check", str(pictures), "--exlude", "x"]) == 1 and "'exclude'" in capsys.readouterr().err


def test_check_shows_the_counts_and_then_every_reason_to_refuse(tmp_path, capsys):
    data = class_folders(tmp_path / "data", {"train/a": 3, "train/b": 3, "test/a": 1})
    (data / "test" / "a" / "copy.png").write_bytes((data / "train" / "a" / "001.png").read_bytes())
    (data / "train" / "a" / "broken.png").write_text("no")
    assert main(["check", str(data), "--sheet", str(tmp_path / "sheet.png")]) == 1
    shown = capsys.readouterr()
    assert "9 cases" in shown.out and "broken.png" in shown.err and "copy.png (test)" in shown.err
