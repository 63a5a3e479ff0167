"""`method probe`: its arithmetic, what it may learn from, and the run and the model that it gives."""

import json
import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import monai_dtsc
from monai_dtsc.data.features import CachedFeatures
from monai_dtsc.methods.probe import ProbeRecipe
from monai_dtsc.networks import Classifier, LinearProbe
from monai_dtsc.networks.features import depth_features
from monai_dtsc.tasks import MultiClass, MultiLabel
from monai_dtsc.training.probe import fit_probe
from monai_dtsc.training.probe.components import Components
from monai_dtsc.training.probe.regression import at_ratio, pseudo_labels, self_train
from tests.making import cohort, metrics, refused, table, weights, with_table

PROBE = {"method": "probe", "backbone": "small", "image_size": 32}


def test_scaling_meets_the_ratio_and_keeps_the_odds_between_cases():
    probabilities, even = torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]]), torch.tensor([[0.5, 0.5]])
    # The odds 9 and 1 become 3 and 1/3, and their squares 9 and 1/9.
    assert at_ratio(probabilities, even)[:, 0, 0].tolist() == pytest.approx([0.75, 0.25], abs=1e-4)
    assert pseudo_labels(probabilities, even)[:, 0, 0].tolist() == pytest.approx([0.9, 0.1], abs=1e-3)


@pytest.mark.parametrize("task", [MultiClass(), MultiLabel()])
def test_without_a_pool_it_is_class_weighted_logistic_regression(task):
    random, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 8, 4])
    rows = np.hstack([random.normal(size=(42, 4)) + np.eye(3, 4)[labels], np.ones((42, 1))])
    marks = np.eye(3, dtype=np.int8)[labels]
    reference = LogisticRegression(C=2, class_weight="balanced", fit_intercept=False, tol=1e-8)
    if task.exclusive:
        expected = reference.fit(rows, labels).coef_
    else:
        marks[:10, 1] = -1
        expected = [reference.fit(rows[mark >= 0], mark[mark >= 0]).coef_[0] for mark in marks.T]
    fitted = self_train(torch.tensor(rows[:, :4]).float(), marks, torch.zeros(0, 4), task, ProbeRecipe(penalty=0.5))
    assert np.allclose(fitted.T, expected, atol=0.01)


def test_self_training_turns_the_boundary_into_the_gap_between_clusters():
    sides = torch.arange(400) % 2
    pool = torch.randn(400, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([0.1, 1.0])
    pool[:, 0] += 2 * sides - 1
    labeled, marks = torch.tensor([[-1.0, -1.0], [1.0, 1.0]]).repeat(2, 1), np.eye(2, dtype=np.int8)[sides[:4]]

    def accuracy(rounds):
        fitted = self_train(labeled, marks, pool, MultiClass(), ProbeRecipe(rounds=rounds))
        return ((pool @ fitted[:2] + fitted[2]).argmax(dim=1) == sides).float().mean()

    assert accuracy(0) < accuracy(3) < accuracy(20)


def test_components_are_divided_by_the_root_of_their_singular_values():
    # Two equal columns and one apart, so the singular values are as the root of 2 to 1. The last column is constant.
    rows = torch.tensor([[1.0, 5, 1, 7], [1, 5, -1, 7], [-1, -5, 1, 7], [-1, -5, -1, 7]])
    variances = Components.fit(lambda cases: rows, range(4), 384)(rows).square().mean(dim=0)
    assert variances.tolist() == pytest.approx([math.sqrt(2) / (1 + math.sqrt(2)), 1 / (1 + math.sqrt(2))], abs=1e-4)


def test_no_held_out_patient_informs_a_probe(tmp_path):
    sides = ["test"] * 8 + [""] * 40
    rows = [f"{n:03d}.png,{'ab'[n % 2] * (n % 4 < 2)},p{n // 4},{sides[n]}" for n in range(48)]
    found = cohort(with_table(tmp_path, "\n".join(["image,label,patient,split", *rows]), 48), cross_fit=True)
    cases, read = found.cases, set()

    def features(some):
        read.update(some["image"])
        return torch.rand(48, 6, generator=torch.Generator().manual_seed(0))[some.index.tolist()]

    fit_probe(found, features, ProbeRecipe(), fold=1)
    held_out = {"p0", "p1", *cases["patient"][cases["cross_fold"] == 1]}
    assert len(held_out) == 4 and read == set(cases["image"][~cases["patient"].isin(held_out)])


def test_a_volume_keeps_its_slabs_apart():
    volumes = torch.rand(2, 1, 16, 16, 12, generator=torch.Generator().manual_seed(0))
    deep, flat = Classifier("small", 1, 2, (16, 16, 12)).eval(), Classifier("small", 1, 2, (16, 16)).eval()
    flat.backbone = deep.backbone.network
    slices = [depth_features(flat, volumes[..., depth]) for depth in range(12)]
    slabs = depth_features(deep, volumes).unflatten(1, (8, -1))
    assert torch.allclose(slabs[:, 0], (slices[0] + slices[1]) / 2, atol=1e-6)
    assert torch.allclose(slabs[:, 7], slices[11], atol=1e-6)
    assert LinearProbe(deep, 3, (1, 16, 16, 12))(volumes).shape == (2, 3)


@pytest.fixture(scope="module")
def probed(pictures, tmp_path_factory):
    return monai_dtsc.train(dataset_dir=pictures, output_dir=tmp_path_factory.mktemp("probe"), test_size=0.2, **PROBE)


def test_a_probe_run_is_an_ordinary_run(probed, pictures):
    folder = probed.folder
    scores, split, held_out = metrics(folder), table(folder / "split.csv"), table(folder / "out_of_fold.csv")
    assert (
        scores["cross_validated"] and scores["calibrated"] and min(scores["val"]["auc"], scores["test"]["auc"]) > 0.95
    )
    assert list("fold " + held_out["fold"].astype(str)) == [role for role in split["held_out_for"] if role]
    assert (folder / "seen.pt").exists() and "of step" not in (folder / "report.html").read_text()
    stored = table(folder / "predictions.csv")
    fresh = probed.predict(pictures).set_index("image").loc[stored["image"]]
    assert np.allclose(fresh["p_down"], stored["p_down"], atol=1e-4)


def test_with_cached_features_a_run_makes_no_pass_over_many_cases(probed, pictures, tmp_path, monkeypatch):
    passed, normalize = [], Classifier.normalize
    monkeypatch.setattr(
        Classifier, "normalize", lambda self, images: passed.append(len(images)) or normalize(self, images)
    )
    keys = {"label_fraction": 0.5, "prevalence": "estimate", "method_args": {"rounds": 0}, "test_size": 0.2}
    monai_dtsc.train(dataset_dir=pictures, output_dir=tmp_path, **PROBE, **keys)
    monai_dtsc.suggest(tmp_path, 5)
    assert 0 < sum(passed) <= 14  # one for each of the report's cards, and some to learn the features' width


def test_an_exported_probe_can_be_fitted_again(probed, pictures, tmp_path):
    bundle = monai_dtsc.export(probed.folder, tmp_path / "zoo")
    again = monai_dtsc.train(bundle, dataset_dir=pictures, output_dir=tmp_path / "again", test_size=0.2, seed=1)
    before, after = weights(probed.folder), weights(again.folder)
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith("encoder.backbone"))
    assert metrics(again.folder)["test"]["auc"] > 0.95


def test_a_model_file_cannot_make_a_probe_read_weights(probed, tmp_path):
    probed.save(tmp_path)
    about = json.loads((tmp_path / "model.json").read_text())
    about["network"]["encoder"]["weights"] = str(tmp_path / "absent.pt")
    (tmp_path / "model.json").write_text(json.dumps(about))
    assert torch.equal(monai_dtsc.load_model(tmp_path).network.head.weight, probed.network.head.weight)


def test_findings_are_probed(tmp_path):
    rows = [f"{n:03d}.png,{['across|any', 'down|?any'][n % 2] * (n < 24)}" for n in range(40)]
    found = cohort(with_table(tmp_path, "\n".join(["image,label", *rows]), 40), 32, cross_fit=True)
    torch.manual_seed(0)
    features = CachedFeatures(found, Classifier("small", 1, 2, (32, 32)))
    logits = fit_probe(found, features, ProbeRecipe())(features(found.side("train", False)))
    assert found.classes == ["across", "any", "down"] and (logits[:, 1] > 0).all()
    assert logits[1::2, 2].min() > logits[::2, 2].max()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"method_args": {"round": 1}}, "Did you mean 'rounds'"),
        ({"ensemble": True}, "Leave out ensemble"),
        ({"network_def": {"_target_": "torch.nn.Linear", "in_features": 1, "out_features": 2}}, "Choose a backbone"),
    ],
)
def test_what_a_probe_cannot_do_is_refused_before_anything_is_written(keys, words, pictures, tmp_path):
    with refused(words):
        monai_dtsc.train(dataset_dir=pictures, output_dir=tmp_path / "run", **PROBE, **keys)
    assert not (tmp_path / "run").exists()
