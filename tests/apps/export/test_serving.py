"""serve.onnx, and the model card's example of it."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import monai_dtsc
from monai_dtsc.apps.export.serving import serving_graph
from monai_dtsc.io.scan import Scan
from monai_dtsc.model.calibration import OperatingPoint
from monai_dtsc.transforms.preprocess import Preprocess, to_unit
from tests.apps.export.card import run_card_example
from tests.making import save, stripes

PICTURES = {
    "grey": stripes(1, size=75)[:50],
    "small": stripes(2, True, 21),
    "16 bits": stripes(3, True, 40).astype("u2") * 15 + 300,
    "color": np.stack([stripes(4), stripes(5), stripes(6, True)], axis=2),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_the_cards_example_gives_our_prediction(exported, tmp_path, kind):
    ours = monai_dtsc.load_model(exported).predict(save(tmp_path / "case.png", PICTURES[kind])).iloc[0]
    found = run_card_example(exported, tmp_path / "case.png")
    assert found["probabilities"] == pytest.approx([ours["p_across"], ours["p_down"]], abs=0.002)
    assert (found["prediction"], found["classes"]) == (ours["prediction"], ["across", "down"])


def preprocessed(preprocess, **inputs):
    """What serve.onnx hands to the network, through one that only flattens it, and an activation that does nothing."""
    network = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> network (float[] image) => (float[] pred) {pred = Flatten(image)}'
    )
    model = SimpleNamespace(
        preprocess=preprocess,
        description=SimpleNamespace(classes=[""] * preprocess.channels * np.prod(preprocess.size), reading={}),
        decider=SimpleNamespace(rule=SimpleNamespace(weights=[], thresholds=[])),
        task=SimpleNamespace(name="", activation="identity"),
    )
    return onnxruntime.InferenceSession(serving_graph(model, network).SerializeToString()).run(None, inputs)[0]


@pytest.mark.parametrize(
    ("preprocess", "shape", "top"),
    [
        (Preprocess([48, 40]), (1, 301, 29), 4095),
        (Preprocess([48, 40]), (3, 48, 40), 255),
        (Preprocess([16, 16], 3), (3, 37, 9), 255),
        (Preprocess([16, 16], 3), (3, 37, 9), 4095),
        (Preprocess([16, 16], 3), (1, 37, 9), 200),
        (Preprocess([16, 16], window=[-20, 80]), (1, 37, 16), 200),
        (Preprocess([16, 16], 2), (2, 37, 9), 200),
        (Preprocess([12, 12, 8], field_of_view=[30, 30, 24]), (1, 17, 9, 5), 900),
        (Preprocess([12, 12, 8], 3, field_of_view=[30, 30, 24]), (3, 50, 21, 13), 200),
        (Preprocess([12, 12, 8], window=[0, 80], field_of_view=[30, 30, 24]), (1, 50, 21, 13), 200),
        (Preprocess([12, 12, 8], keep_slices=True), (1, 20, 31, 3), 900),
        (Preprocess([12, 12, 8], keep_slices=True), (1, 20, 31, 11), 900),
    ],
)
def test_the_graph_preprocesses_as_we_do(preprocess, shape, top):
    values = np.random.default_rng(0).uniform(0, top, (2, *shape)).astype("f4")
    values[1] *= 0.9
    values[1, :, :4] = 0
    inputs, spacing, color = {"image": values}, np.array([1, 1.5, 3], "f4"), shape[0] == 3
    if preprocess.field_of_view:
        inputs["spacing"] = spacing
    if color and len(shape) == 4:
        inputs["color"] = np.array(color := False)
    expected = [to_unit(preprocess.compact(Scan(case, np.diag([*spacing, 1]), color))).ravel() for case in values]
    gaps = np.abs(preprocessed(preprocess, **inputs) - np.stack(expected))
    assert gaps.max() < 1.01 / 255 and gaps.mean() < 1e-4  # a value may round the other way


def test_a_volume_without_a_spacing_has_the_models():
    preprocess, values = Preprocess([4, 4, 4], window=[0, 1], field_of_view=[8, 8, 8]), np.ones((1, 1, 2, 4, 4), "f4")
    assert preprocessed(preprocess, image=values).reshape(4, 16).mean(axis=1).tolist() == [0, 1, 1, 0]


def test_the_metadata_holds_the_operating_point(exported):
    model = monai_dtsc.load_model(exported)
    points = {"operating_points": {"down": OperatingPoint(score="sensitivity", rate=0.9)}}
    model = replace(model, calibration=model.calibration.model_copy(update=points))
    served = serving_graph(model, onnx.load(exported / "models" / "model.onnx"))
    thresholds = json.loads({fact.key: fact.value for fact in served.metadata_props}["thresholds"])
    assert thresholds == model.decider.rule.thresholds and thresholds[0] is None and 0 < thresholds[1] < 1
