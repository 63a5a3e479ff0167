import os
import subprocess
import sys
import time

import pytest

from monai_dtsc.apps.cli import main
from monai_dtsc.apps.study import runner
from monai_dtsc.apps.study.plan import arms_of, read_study
from monai_dtsc.methods.registry import checked_arguments
from monai_dtsc.templates import TEMPLATES
from tests.making import TINY, metrics, table


def words(pictures, folder, *more):
    keys = [word for key, value in TINY.items() if key != "cross_fit" for word in (f"--{key}", str(value))]
    return ["compare", "--dataset_dir", str(pictures), "--output_dir", str(folder), *keys, *more]


def test_a_study_pairs_its_runs_and_scores_the_test_split_only_when_asked(pictures, tmp_path, launched, capsys):
    study = words(
        pictures,
        tmp_path,
        "--seeds",
        "0,1",
        "--label_fractions",
        "0.5",
        "--all_labels",
        "--sweep",
        "method_args#lambda_r=0,1",
    )
    assert main(study) == 0
    rows = table(tmp_path / "results.csv")
    assert list(rows["method"]) == ["supervised", "dtsc", "dtsc", "all labels"] and list(rows["labeled_train"]) == [
        42,
        42,
        42,
        84,
    ]
    baseline = [metrics(folder)["val"]["auc"] for folder in tmp_path.glob("runs/supervised*")]
    assert rows["auc"][0] == pytest.approx(sum(baseline) / 2) and float(rows["difference"][1]) == pytest.approx(
        rows["auc"][1] - rows["auc"][0]
    )
    assert len({(folder / "split.csv").read_text() for folder in tmp_path.glob("runs/*0.5*seed1")}) == 1
    assert "unlabelled data" in (tmp_path / "results.md").read_text().splitlines()[0]
    assert (
        r"lambda\_r=0 & 50\%" in (tmp_path / "results.tex").read_text()
        and (tmp_path / "results.html").read_text().count("<svg") == 2
    )
    assert not list(tmp_path.glob("runs/*/predictions.csv"))

    assert main([*study, "--test"]) == 0
    assert len(launched) == len(list(tmp_path.glob("runs/*/predictions.csv"))) == 8 and (tmp_path / "test.md").exists()
    assert main([*study, "--learning_rate", "0.5"]) == 1 and "learning_rate" in capsys.readouterr().err


def test_a_failed_run_does_not_stop_the_others(pictures, tmp_path, launched):
    assert main(words(pictures, tmp_path, "--seeds", "0", "--sweep", "method_args#pool_size=0,8")) == 1
    assert len(table(tmp_path / "results.csv")) == 2 and "1 of the runs failed" in (tmp_path / "results.md").read_text()


def test_cross_validation_pools_every_case_once_and_trains_a_final_model(pictures, tmp_path, launched):
    assert main(words(pictures, tmp_path, "--seeds", "0", "--folds", "3")) == 0
    pooled = [table(file) for file in (tmp_path / "out_of_fold").iterdir()]
    assert len(pooled) == 2 and all(len(rows) == rows["image"].nunique() == 120 for rows in pooled)
    counts = metrics(next(tmp_path.glob("runs/*final")))["counts"]
    assert (
        counts["labeled_train"] + counts["labeled_val"] == 120
        and table(tmp_path / "results.csv")["pooled_auc"].between(0, 1).all()
    )


def test_a_killed_study_repeats_no_finished_run(pictures, tmp_path, launched):
    study = words(pictures, tmp_path, "--seeds", "0")
    program = [sys.executable, "-c", "import sys; from monai_dtsc.apps.cli import main; main(sys.argv[1:])", *study]
    with subprocess.Popen(program, start_new_session=True, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob("runs/dtsc*/console.txt")):
            time.sleep(0.05)
        os.killpg(process.pid, 9)
    assert main(study) == 0
    assert len(launched) == 1 and "runs/dtsc" in launched[0]


@pytest.mark.parametrize("name", [path.stem for path in (TEMPLATES / "studies").iterdir()])
def test_shipped_studies_are_valid_and_have_their_baseline(name):
    arms = arms_of(read_study(name, {}, {}))
    for arm, keys in arms.items():
        assert checked_arguments(keys["method"], keys["method_args"]) == keys["method_args"]
        assert arm.baseline() in arms or arm.name == "all labels"


def test_each_job_gets_its_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in runner._Launcher(tmp_path, None).slots.queue] == ["4", "6"]
