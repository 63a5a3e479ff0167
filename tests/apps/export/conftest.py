import pytest

from monai_dtsc.apps.cli import main


@pytest.fixture(scope="session")
def exported(run, tmp_path_factory):
    parent = tmp_path_factory.mktemp("zoo")
    assert main(["export", str(run), str(parent / "first")]) == 0
    assert main(["export", str(run), str(parent / "first")]) == 1
    return (parent / "first").rename(parent / "moved")
