"""An exported bundle where our package cannot be imported."""

import json
import re
import subprocess
import sys
from importlib.metadata import requires

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage

import monai_dtsc
from monai_dtsc.apps.export.scripts import LoadImageScand, PrepareScand
from monai_dtsc.transforms import Preprocess
from tests.making import dicom, infer, refused, save, stripes, table

# All that we depend on and the bundle does not. None in sys.modules makes its import fail.
ABSENT = "monai_dtsc timm transformers pydantic sklearn joblib openpyxl charset_normalizer safetensors itk matplotlib"
ALONE = f"""
import runpy, sys
sys.modules.update(dict.fromkeys("{ABSENT} tensorboard einops onnx onnxruntime torchvision yaml tqdm".split()))
runpy.run_module("monai.bundle", run_name="__main__", alter_sys=True)
"""


def test_the_bundle_writes_our_table_with_monai_alone(exported, tmp_path):
    new, grey = tmp_path / "new", stripes(900, size=45)
    save(new / "=grey.png", grey)
    save(new / "deep.png", stripes(901, True, 70).astype("u2") * 16)
    save(new / "color.jpg", np.stack([grey, grey.T, 255 - grey], axis=2))
    save(new / "strange.png", np.tri(32, dtype="u1") * 255)
    window = {"WindowCenter": 1000, "WindowWidth": 900, "StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3"}
    dicom(new / "sub" / "inverted.dcm", grey.astype("u2") * 8, photometric="MONOCHROME1", **window)
    (new / "broken.png").write_text("broken")
    keys = ["--config_file", exported / "configs" / "inference.json", "--dataset_dir", new, "--output_dir", "out"]
    command = [sys.executable, "-c", ALONE, "run", "inference", *keys]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Error: 1 of the cases have no prediction, such as broken.png" in done.stderr
    assert "install monai-dtsc" in done.stdout + done.stderr and "Traceback" not in done.stderr

    with refused("broken.png"):
        infer(tmp_path / "ours", model_dir=exported, dataset_dir=new, allow_mixed=True)
    found, expected = (table(tmp_path / name / "predictions.csv") for name in ("out", "ours"))
    numbers = ["p_across", "p_down", "doubt"]
    assert list(found) == list(expected) and found.drop(columns=numbers).equals(expected.drop(columns=numbers))
    found, expected = (rows[numbers].replace("", "nan").astype(float) for rows in (found, expected))
    assert np.allclose(found, expected, atol=1e-5, equal_nan=True) and found["p_down"].count() == 5


def test_the_scripts_import_only_what_monai_depends_on(exported):
    monais = {re.match(r"[\w-]+", line)[0].lower() for line in requires("monai")}
    required = json.loads((exported / "configs" / "metadata.json").read_text())["required_packages_version"]
    assert set(required) <= monais
    source = "".join(path.read_text() for path in (exported / "scripts").rglob("*.py"))
    imported = set(re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE)) - sys.stdlib_module_names
    assert imported <= {"scripts", "monai", "torch", "numpy", "PIL", "ignite", *required}


@pytest.mark.parametrize("keys", [{"sensitivity": 0.9}, {"labels": "labels.csv"}, {"datset_dir": "new"}])
def test_a_key_that_monai_alone_would_ignore_is_refused(exported, pictures, tmp_path, monkeypatch, keys):
    monkeypatch.setitem(sys.modules, "monai_dtsc", None)
    with pytest.raises(RuntimeError) as caught:
        infer(tmp_path, str(exported / "configs" / "inference.json"), dataset_dir=pictures, **keys)
    assert f"does not take {next(iter(keys))}" in str(caught.value.__cause__)


def test_a_volume_is_the_same_from_a_series_a_nifti_file_and_an_array(tmp_path):
    values = np.random.default_rng(0).integers(0, 900, (9, 8, 5)).astype("u2")
    for place in range(5):
        tags = {"Modality": "MR", "ImagePositionPatient": [0, 0, 2 * place]}
        dicom(tmp_path / "series" / f"{place}.dcm", values[..., place].T.copy(), **tags)
    nibabel.save(nibabel.Nifti1Image(values, np.diag([-1, -1, 2, 1])), file := tmp_path / "case.nii")
    preprocess = Preprocess([8, 8, 8], field_of_view=[12, 12, 12])
    for image in (tmp_path / "series", file, LoadImage(image_only=True)(file)):
        case = PrepareScand("image", preprocess)(LoadImageScand("image", preprocess)({"image": image}))
        assert torch.equal(case["image"].as_tensor(), preprocess(file))


def test_an_array_is_refused_unless_it_is_known_how_to_read_it(exported, tmp_path):
    preprocess = monai_dtsc.load_model(exported).preprocess
    prepare, file = PrepareScand("image", preprocess), save(tmp_path / "a.png", stripes(1)[:20])
    image = MetaTensor(stripes(1)[:20].T, meta={"original_affine": np.eye(4)})
    assert torch.equal(prepare({"image": image})["image"].as_tensor(), preprocess(file))
    with refused("orientation"):
        prepare({"image": LoadImage(image_only=True)(file)})
    with refused("window"):
        prepare({"image": MetaTensor(stripes(1), meta={"original_affine": np.eye(4), "Modality": "DX"})})
