"""A model is never scored on cases, or patients, that its weights have seen."""

import json
import shutil

import pytest
from PIL import Image

import monai_dtsc
from tests.making import infer, metrics, refused, save, stripes, table, train, with_table


def rows(count):
    return "image,label,patient\n" + "".join(f"{n:03d}.png,{'ab'[n % 2]},P{n:03d}\n" for n in range(count))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return train(folder / "run", dataset_dir=with_table(folder / "data", rows(40), 40))


def images(run, *sides):
    split = table(run / "split.csv")
    return set(split["image"][split["split"].isin(sides)])


def test_fine_tuning_holds_out_nothing_that_any_earlier_run_has_seen(first, tmp_path):
    data = with_table(tmp_path / "data", rows(80), 80)
    second = train(tmp_path / "second", dataset_dir=data, weights=first, split_seed=1, test_size=0.4)
    assert len(images(second, "test")) > 10 and not images(second, "val", "test") & images(first, "train", "val")
    for name in images(first, "train"):  # the second run's record must stand for the first one's too
        (data / name).rename(data / f"renamed{name}")
        (data / "labels.csv").write_text((data / "labels.csv").read_text().replace(name, f"renamed{name}"))
    split = table(train(tmp_path / "third", dataset_dir=data, weights=second, cross_fit=True) / "split.csv")
    assert set(split["image"][split["held_out_for"] != ""]) == images(second, "test")
    assert metrics(tmp_path / "third")["leaks_checked"]


def test_a_given_test_split_loses_the_cases_that_the_weights_have_seen(first, tmp_path):
    text = rows(60).replace("patient\n", "patient,split\n").splitlines()
    text[1:] = [f"{row},{'test' if n < 50 else 'train'}" for n, row in enumerate(text[1:])]
    run = train(tmp_path / "run", dataset_dir=with_table(tmp_path / "data", "\n".join(text), 60), weights=first)
    assert images(run, "test") == images(first, "test") | {f"{n:03d}.png" for n in range(40, 50)}


def test_external_validation_leaves_out_copies_and_patients_by_count(first, tmp_path):
    trained, source, new = sorted(images(first, "train")), first.parent / "data", tmp_path / "new"
    for n in range(10):
        save(new / f"fresh{n}.png", stripes(500 + n, n % 2))
    save(new / "visit.png", stripes(600))
    shutil.copy(source / trained[0], new / "renamed.png")
    Image.open(source / trained[1]).resize((64, 64), Image.Resampling.BICUBIC).save(new / "resaved.jpg", quality=90)
    lines = [f"fresh{n}.png,{'ab'[n % 2]},Q{n}" for n in range(10)]
    lines += ["renamed.png,a,Q20", "resaved.jpg,b,Q21", f"visit.png,a,p {int(trained[2][:3])}"]
    (new / "labels.csv").write_text("\n".join(["image,label,patient", *lines]))
    assert len(infer(tmp_path / "out", model_dir=first, dataset_dir=new)) == 13
    found = metrics(tmp_path / "out")
    assert (found["test"]["cases"], found["seen_cases"], found["leaks_checked"]) == (10, 3, True)


def test_patients_in_folder_names_are_known_at_inference(tmp_path):
    for n in range(16):
        save(tmp_path / "data" / "ab"[n % 2] / f"patient{n:03d}" / "first.png", stripes(n, n % 2))
        save(tmp_path / "new" / "ab"[n % 2] / f"Patient_{n + 12}" / "second.png", stripes(100 + n, n % 2))
    run = train(tmp_path / "run", dataset_dir=tmp_path / "data", test_size=0)
    infer(tmp_path / "out", model_dir=run, dataset_dir=tmp_path / "new")
    assert metrics(tmp_path / "out")["seen_cases"] == 4


def test_with_an_export_the_scores_say_that_leaks_are_unknown(first, tmp_path):
    (tmp_path / "bare").mkdir()
    monai_dtsc.load_model(first).save(tmp_path / "bare")  # the files of an export's models folder
    infer(tmp_path / "out", model_dir=tmp_path / "bare", dataset_dir=first.parent / "data")
    train(tmp_path / "run", dataset_dir=first.parent / "data", weights=tmp_path / "bare")
    for found in (metrics(tmp_path / "out"), metrics(tmp_path / "run")):
        assert not found["leaks_checked"] and any("not known whether" in note for note in found["warnings"])


def test_inference_replaces_only_its_own_files(first, tmp_path):
    data, out = first.parent / "data", tmp_path / "out"
    save(tmp_path / "new" / "a.png", stripes(500))
    infer(out, model_dir=first, dataset_dir=data, explain=1)
    infer(out, model_dir=first, dataset_dir=tmp_path / "new")
    assert [path.name for path in out.iterdir()] == ["predictions.csv"]
    (out / "metrics.json").write_text(json.dumps({"dice": 0.9}))
    infer(out, model_dir=first, dataset_dir=tmp_path / "new")
    with refused("metrics.json", "something else"):
        infer(out, model_dir=first, dataset_dir=data)
    (out / "predictions.csv").write_text("mine")
    with refused("predictions.csv", "something else"):
        infer(out, model_dir=first, dataset_dir=tmp_path / "new")
    assert metrics(out) == {"dice": 0.9} and (out / "predictions.csv").read_text() == "mine"
