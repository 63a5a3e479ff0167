import errno
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
from filelock import FileLock

from monai_dtsc.handlers.resume import ResumeHandler
from monai_dtsc.losses import RelativeLocationLoss
from monai_dtsc.methods import METHODS
from tests.making import ROOT, command, refused, save, stripes, table, train, weights

DROPOUT = {
    "_target_": "DenseNet",
    "spatial_dims": 2,
    "in_channels": 1,
    "out_channels": 2,
    "block_config": [1],
    "init_features": 4,
    "dropout_prob": 0.3,
}


def identical(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert (first / "predictions.csv").read_bytes() == (second / "predictions.csv").read_bytes()


def interrupt(folder, step, number=signal.SIGTERM, **keys):
    between = ResumeHandler._between_steps

    def signalled(self, engine):
        if engine.state.iteration == step:
            os.kill(os.getpid(), number)
        between(self, engine)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=str(128 + number)):
        patch.setattr(ResumeHandler, "_between_steps", signalled)
        train(folder, **keys)
    assert saved_step(folder) == step


def saved_step(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["step"]


@pytest.mark.parametrize("method", ["dtsc", "noteacher_ga"])
def test_resumed_run_equals_uninterrupted_run(method, pictures, tmp_path):
    keys = {"dataset_dir": pictures, "max_steps": 25, "network_def": DROPOUT, "method": method, "validations": 1}
    for step in (2, 5, 6, 18, 24):  # around the change of phase, and at the end of an epoch
        interrupt(tmp_path / "cut", step, signal.SIGINT if step == 2 else signal.SIGTERM, **keys)
    identical(train(tmp_path / "cut", **keys), train(tmp_path / "whole", **keys))


def test_run_killed_while_it_writes_checkpoints_ends_the_same(pictures, tmp_path):
    keys = {"dataset_dir": pictures, "max_steps": 150, "checkpoint_minutes": 0}
    for step in (28, 90):
        with subprocess.Popen(
            command(tmp_path / "cut", **keys), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            while process.poll() is None and not (
                (tmp_path / "cut" / "checkpoint.pt").exists() and saved_step(tmp_path / "cut") >= step
            ):
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    identical(train(tmp_path / "cut", **keys), train(tmp_path / "whole", **keys))


def test_workers_do_not_change_the_result(pictures, tmp_path):
    identical(
        *(
            train(tmp_path / str(workers), dataset_dir=pictures, workers=workers, cache_dir=tmp_path / f"c{workers}")
            for workers in (0, 2)
        )
    )


def test_changed_settings_or_data_are_refused_by_name(pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    interrupt(tmp_path / "run", 3, dataset_dir=data)
    for key, value in (("learning_rate", 0.1), ("method_args#lambda_r", 0), ("perturb#transforms#0#degrees", 5)):
        with refused(key.split("#")[0], f"is now {value}"):
            train(tmp_path / "run", dataset_dir=data, **{key: value})
    save(data / "down" / "061.png", stripes(999))
    with refused("down/061.png"):
        train(tmp_path / "run", dataset_dir=data)
    assert saved_step(tmp_path / "run") == 3


def test_a_finished_run_is_never_overwritten(run, pictures):
    before = {path: path.stat().st_mtime_ns for path in run.iterdir() if path.name != ".lock"}
    train(run, dataset_dir=pictures, max_steps=60, val_size=0.3)
    with refused("finished", "max_steps was 60"):
        train(run, dataset_dir=pictures, val_size=0.3)
    assert before == {path: path.stat().st_mtime_ns for path in run.iterdir() if path.name != ".lock"}


def test_a_folder_that_is_in_use_or_someone_elses_is_refused(pictures, tmp_path):
    with FileLock(tmp_path / ".lock"), refused("Another run"):
        train(tmp_path, dataset_dir=pictures)
    (tmp_path / "model.pt").write_text("theirs")
    with refused("model.pt"):
        train(tmp_path, dataset_dir=pictures)
    with refused("inside dataset_dir"):
        train(pictures / "run", dataset_dir=pictures)


def test_a_full_disk_leaves_the_last_checkpoint(pictures, tmp_path, monkeypatch):
    def full(state, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupt(tmp_path, 3, dataset_dir=pictures)
    monkeypatch.setattr(torch, "save", full)
    with refused("checkpoint.pt", "No space left"):
        train(tmp_path, dataset_dir=pictures)
    assert saved_step(tmp_path) == 3 and not list(tmp_path.glob(".*.part"))


def out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda _, rows, *rest: rows.sum() * torch.nan, ["'rl_c' is nan at step 3"]),
        (out_of_memory, ["unlabeled_batch (8)"]),
    ],
)
def test_a_fault_in_a_step_is_named_and_leaves_a_good_checkpoint(fault, words, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(RelativeLocationLoss, "forward", fault)
    with refused(*words):
        train(tmp_path, dataset_dir=pictures, checkpoint_minutes=0)
    assert saved_step(tmp_path) == 2


def test_two_ranks_match_each_other_and_one_process_and_resume(pictures, tmp_path):
    plain = {"_target_": "tests.making.small_network", "norm": False, "classes": 2}
    keys = {
        "dataset_dir": pictures,
        "max_steps": 30,
        "network_def": plain,
        "amp": False,
        "validations": 1,
        "val_size": 0.6,
    }
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nnodes=1",
        "--nproc_per_node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    )
    launcher += ("--local-addr=127.0.0.1", "-m", "tests.apps.two_ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        command(tmp_path / "two", launcher, **keys),
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    for moment in ("stopped", "whole", "normed", "folded", *METHODS):
        torch.testing.assert_close(
            *(torch.load(tmp_path / f"{moment}{rank}.pt", weights_only=True) for rank in (0, 1)), rtol=0, atol=0
        )
    identical(tmp_path / "two", tmp_path / "stopped")
    identical(tmp_path / "folded", tmp_path / "folded_cut")
    train(tmp_path / "one", **keys)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-3, rtol=1e-3)
    two, one = (table(tmp_path / name / "predictions.csv")["p_down"] for name in ("two", "one"))
    assert list(two) == pytest.approx(list(one), abs=1e-3)
