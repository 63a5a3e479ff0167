import json
import shutil

import pytest

import monai_dtsc
from monai_dtsc.errors import InputError
from tests.making import infer, refused, train


def tampered(run, folder, **changes):
    shutil.copytree(run, folder)
    about = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(about | changes))
    return folder


def attacks(mark):
    call = {"_target_": "os.mkdir", "path": str(mark)}
    dense = {"_target_": "DenseNet121", "spatial_dims": 2, "in_channels": 1}
    return [
        {"network": call},
        {"network": dense | {"out_channels": call}},
        {"network": dense | {"out_channels": f"$__import__('os').mkdir('{mark}')"}},
        {"network": {"_target_": "monai_dtsc.networks.Ensemble", "members": [call]}},
        {"network": {"_target_": "monai.networks.nets.densenet.os.mkdir", "path": str(mark)}},
        {"transforms": [{"_target_": "Lambdad", "keys": "image", "func": call | {"_mode_": "callable"}}]},
        {"transforms": [{"_target_": "SaveImaged", "keys": "image", "output_dir": str(mark)}]},
    ]


@pytest.mark.parametrize("number", range(len(attacks(""))))
def test_a_models_files_never_run_code(number, run, pictures, tmp_path):
    folder = tampered(run, tmp_path / "model", **attacks(tmp_path / "ran")[number])
    with pytest.raises(InputError, match="trust_code"):
        monai_dtsc.load_model(folder)
    with pytest.raises(InputError, match="trust_code"):
        monai_dtsc.export(folder, tmp_path / "zoo")
    with refused("--trust_code true"):
        infer(tmp_path / "out", model_dir=folder, dataset_dir=pictures)
    assert not (tmp_path / "ran").exists()


def test_fine_tuning_reads_only_the_weights(run, pictures, tmp_path):
    folder = tampered(run, tmp_path / "model", **attacks(tmp_path / "ran")[0])
    assert (train(tmp_path / "run", dataset_dir=pictures, weights=folder) / "model.pt").exists()
    assert not (tmp_path / "ran").exists()


def test_a_model_cannot_set_keys_of_the_command(run, tmp_path):
    folder = tampered(run, tmp_path / "model", reading={"labels": "/no/such.csv", "channel": None})
    assert monai_dtsc.load_model(folder).description.reading == {"channel": None}


def test_a_network_of_your_own_needs_trust_code(pictures, tmp_path):
    network = {"_target_": "tests.making.small_network", "classes": 2}
    run = train(tmp_path / "run", dataset_dir=pictures, network_def=network)
    with refused("tests.making.small_network", "--trust_code true"):
        infer(tmp_path / "out", model_dir=run, dataset_dir=pictures / "across")
    assert len(infer(tmp_path / "out", model_dir=run, dataset_dir=pictures / "across", trust_code="true")) == 60
