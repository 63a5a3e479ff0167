import logging

import pytest
import torch
from monai.bundle import run as run_bundle

from tests.making import class_folders, train


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests in tests/gpu")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if (item.path.parent.name == "gpu") == config.getoption("gpu")]


@pytest.fixture(autouse=True, scope="session")
def isolated(tmp_path_factory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        if not pytestconfig.getoption("gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        torch.set_num_threads(1)
        yield


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("monai_dtsc")
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, "monai_dtsc")
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("pictures"), {"across": 60, "down": 60, "unlabeled": 130})


@pytest.fixture(scope="session")
def run(pictures, tmp_path_factory):
    """A finished, calibrated DT-SC run. Tests leave it as it is."""
    return train(tmp_path_factory.mktemp("run"), dataset_dir=pictures, max_steps=60, val_size=0.3)


@pytest.fixture
def launched(monkeypatch):
    """Runs in this process, which saves importing MONAI for each."""
    from monai_dtsc.apps.study import runner

    names = []

    class Process:
        returncode = 0

        def __init__(self, command, **_):
            names.append(command[-1])
            try:
                run_bundle("training", config_file=command[-3], args_file=command[-1])
            except RuntimeError:
                self.returncode = 1

        wait = terminate = lambda self: None

    monkeypatch.setattr(runner, "subprocess", type("Module", (), {"Popen": Process}))
    return names
