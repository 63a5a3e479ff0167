"""Inference, explanations, the report and suggestions."""

import re

import numpy as np
import pytest

import monai_dtsc
from monai_dtsc.apps.cli import main
from monai_dtsc.apps.suggest import choose
from tests.making import COLUMNS, infer, metrics, refused, same_predictions, save, stripes, table, train, with_table


def test_inference_on_the_test_cases_repeats_the_run(run, pictures, tmp_path):
    listed = table(run / "predictions.csv")[["image", "label"]]
    listed.assign(image=f"{pictures}/" + listed["image"], site=["A", "b", "a"] * 8).to_csv(
        tmp_path / "cases.csv", index=False
    )
    found = infer(tmp_path / "out", model_dir=run, dataset_dir=tmp_path / "cases.csv", breakdown="site")
    same_predictions(found.assign(image=found["image"].str.extract(r"(\w+/\d+\.png)")[0]), run)
    scores = metrics(tmp_path / "out")["test"]
    assert scores["auc"] == pytest.approx(metrics(run)["test"]["auc"])
    assert {site: part["cases"] for site, part in scores["by"]["site"].items()} == {"A": 16, "b": 8}


def test_a_case_gives_the_same_alone_and_in_a_folder(run, pictures):
    model = monai_dtsc.load_model(run)
    together = model.predict(pictures)
    same_predictions(together, run)
    assert np.allclose(model.predict(pictures / "across" / "001.png")[COLUMNS], together[COLUMNS][:1], atol=1e-5)


def test_an_unreadable_file_gets_a_row_and_an_error_and_a_strange_one_a_flag(run, tmp_path):
    save(tmp_path / "new" / "a.png", stripes(500))
    save(tmp_path / "new" / "c.png", np.tri(32, dtype="u1") * 255)
    (tmp_path / "new" / "b.png").write_text("broken")
    with refused("b.png"):
        infer(tmp_path / "out", model_dir=run, dataset_dir=tmp_path / "new", explain=5)
    rows = table(tmp_path / "out" / "predictions.csv")
    assert list(rows["prediction"][:2]) == ["across", ""] and "cannot be read" in rows["error"][1]
    assert list(rows["unlike_training"]) == ["False", "", "True"] and not (tmp_path / "out" / "metrics.json").exists()
    assert (tmp_path / "out" / "explanations.html").read_text().count("<img") == 2 * 6


def test_inference_never_writes_over_a_run(run, pictures):
    with refused("never overwritten"):
        infer(run, model_dir=run, dataset_dir=pictures)


def test_report_is_offline_and_its_shareable_copy_holds_no_case(tmp_path, pictures):
    run = train(tmp_path / "run", dataset_dir=pictures)
    assert main(["report", str(run), str(tmp_path / "safe.html")]) == 0
    full, safe = (run / "report.html").read_text(), (tmp_path / "safe.html").read_text()
    assert "<img" in full and ".png" in full and not re.search(r'(src|href)="(?!data:|#)', full)
    assert safe.count("<svg") == full.count("<svg") >= 6
    assert not any(text in safe for text in ("<img", "data:image", ".png", str(pictures), str(tmp_path)))
    assert (
        "<img" not in (train(tmp_path / "b", dataset_dir=pictures, shareable_report=True) / "report.html").read_text()
    )


def test_suggestions_are_doubtful_and_diverse():
    features = np.repeat(np.eye(4), 10, axis=0) + np.random.default_rng(0).normal(0, 0.01, (40, 4))
    doubt = np.tile([0.9, 0.9, 0.9, 0.9, 0.9, 0, 0, 0, 0, 0], 4) + np.repeat([0.05, 0, 0, 0], 10)
    chosen = choose(doubt, features, np.arange(40), 4)
    assert sorted(chosen // 10) == [0, 1, 2, 3] and doubt[chosen].min() > 0.8


def test_filled_in_suggestions_add_labels_and_keep_the_split(run, pictures, tmp_path):
    arguments = ["suggest", str(run), "--count", "10", "--out", str(tmp_path / "next.csv")]
    assert (main(arguments), main(arguments)) == (0, 1)
    rows = table(tmp_path / "next.csv")
    assert rows["image"].nunique() == 10 and rows["image"].str.startswith("unlabeled/").all()
    rows.assign(label=["Down"] * 7 + [""] * 3).to_csv(tmp_path / "next.csv", sep=";", index=False)
    train(tmp_path / "second", dataset_dir=pictures, val_size=0.3, more_labels=tmp_path / "next.csv")
    with refused("--more_labels"):
        train(tmp_path / "third", dataset_dir=pictures, labels=tmp_path / "next.csv")
    before, after = table(run / "split.csv"), table(tmp_path / "second" / "split.csv")
    assert list(before["split"]) == list(after["split"]) and after["labeled"].sum() == before["labeled"].sum() + 7


@pytest.mark.parametrize("findings", [False, True])
def test_label_spreading_labels_the_unlabelled_cases_without_the_test_labels(findings, tmp_path):
    def spread(name, wrong):
        sides = ["test" if n < 10 else "val" if n < 20 else "train" for n in range(80)]
        names = [["across", "down|striped" if findings else "down"][(n + (wrong and n < 10)) % 2] for n in range(80)]
        rows = "".join(f"{n:03d}.png,{names[n] * (n < 40)},{sides[n]}\n" for n in range(80))
        data = with_table(tmp_path / f"{name}-data", "image,label,split\n" + rows, 80)
        for n in range(1, 80, 2):  # untrained features tell brightness, and little else
            save(data / f"{n:03d}.png", ((stripes(n, True) / 255) ** 4 * 255).astype("u1"))
        words = ["label_spreading", str(data), "--output_dir", str(tmp_path / name), "--backbone", "small"]
        assert main([*words, "--image_size", "32"]) == 0 and main(words) == 1  # never overwritten
        return table(tmp_path / name / "predictions.csv")

    right, wrong = spread("right", False), spread("wrong", True)
    assert list(right["p_down"]) == list(wrong["p_down"]) and len(right) == 60
    assert ((right["p_down"] > 0.5) == (right["image"].str[:3].astype(int) % 2 == 1)).mean() > 0.9
    assert metrics(tmp_path / "right")["test"]["auc"] > 0.9 > metrics(tmp_path / "wrong")["test"]["auc"]
