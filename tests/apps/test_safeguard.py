import json

import pytest
import torch

from monai_dtsc.apps.cli import main
from tests.apps.test_resume import identical, interrupt
from tests.making import metrics, train, weights


def validations(run):
    return [row["auc"] for row in json.loads((run / "run.json").read_text())["history"]["validation"]]


def test_a_method_that_harms_leaves_the_user_the_baselines_own_model(pictures, tmp_path, monkeypatch):
    def unlearn(self, step):
        return {"harm": -2 * step.supervised}

    monkeypatch.setattr("monai_dtsc.DTSCPlusHandler.loss_terms", unlearn)
    keys = {"dataset_dir": pictures, "max_steps": 40}
    kept, baseline = (train(tmp_path / name, method=name, **keys) for name in ("dtsc_plus", "supervised"))
    torch.testing.assert_close(weights(kept), weights(baseline), rtol=0, atol=0)
    assert any("did not beat the labels alone" in note for note in metrics(kept)["warnings"])


def test_the_safeguard_leaves_the_methods_training_alone_and_resumes(pictures, tmp_path):
    keys = {"dataset_dir": pictures, "method": "dtsc_plus"}
    guarded, bare = train(tmp_path / "on", **keys), train(tmp_path / "off", safeguard=False, **keys)
    for more, fewer in zip(validations(guarded), validations(bare), strict=True):
        assert more.items() > fewer.items()
    interrupt(tmp_path / "cut", 4, **keys)
    identical(train(tmp_path / "cut", **keys), guarded)
    assert validations(tmp_path / "cut") == validations(guarded)


@pytest.mark.parametrize(("keys", "guarded"), [({}, False), ({"safeguard": True}, True)])
def test_a_published_method_has_no_safeguard_unless_asked(pictures, tmp_path, keys, guarded):
    assert ("labels alone" in validations(train(tmp_path, dataset_dir=pictures, **keys))[0]) == guarded


def test_a_study_scores_the_method_itself(pictures, tmp_path, launched):
    words = f"compare --dataset_dir {pictures} --output_dir {tmp_path} --seeds 0 --backbone small --max_steps 2"
    assert main([*words.split(), "--image_size", "32"]) == 0
    (run,) = (tmp_path / "runs").glob("dtsc_plus*")
    assert set(validations(run)[0]) == {"teacher", "student"}
