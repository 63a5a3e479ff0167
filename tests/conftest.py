import logging

import pytest
import torch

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
