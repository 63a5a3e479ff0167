"""A bundle carries the licence of the weights that its training started from."""

import pytest

from monai_dtsc.apps.export.licence import licence_of


def licence(backbone, folder=None, **keys):
    return licence_of({"backbone": str(folder or backbone), "pretrained": True, "weights": None, **keys}, backbone)


@pytest.mark.parametrize("keys", [{}, {"weights": "/site/copy.safetensors"}])
def test_a_non_commercial_backbone_leads_the_licence_file(keys):
    found = licence("convnextv2_atto.fcmae", **keys)
    assert found.name == "cc-by-nc-4.0" and "/site" not in found.text
    assert "cc-by-nc-4.0" in found.text.splitlines()[0] and "forbids commercial use" in found.text.splitlines()[0]


def test_random_weights_and_apache_backbones_keep_the_plain_licence():
    for found in (licence("convnextv2_atto.fcmae", pretrained=False), licence("small"), licence("resnet18")):
        assert found.name == "apache-2.0" and found.text.lstrip().startswith("Apache License")


def test_a_folder_has_the_licence_on_its_card_and_nothing_else_is_guessed(tmp_path):
    assert licence("resnet18", tmp_path).name == licence("resnet18", weights="own.pt").name == "unknown"
    assert licence(None).name == "unknown"
    (tmp_path / "README.md").write_text("---\nlicense: cc-by-nc-nd-4.0\n---\n")
    assert licence("resnet18", tmp_path).name == "cc-by-nc-nd-4.0"
