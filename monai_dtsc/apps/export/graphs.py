"""A model's network as TorchScript and ONNX."""

import copy
import json
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_dtsc.apps.export.serving import asks_if_color, serving_graph, takes_color, takes_spacing
from monai_dtsc.errors import RunError
from monai_dtsc.io.scan import Scan
from monai_dtsc.model.trained import Model
from monai_dtsc.networks import FeatureTap, logits_of
from monai_dtsc.transforms.dictionary import after_reading, transform_cases
from monai_dtsc.transforms.preprocess import to_unit

TOLERANCE = 1e-4
SERVING_TOLERANCE = 0.01  # it resizes by itself, and a pixel may round the other way


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _traceable(network: nn.Module) -> nn.Module:
    """A copy whose traced state has the keys of model.pt. TorchScript would add the buffers that are not stored."""
    network = copy.deepcopy(network).eval()
    for module in network.modules():
        for name in list(module._non_persistent_buffers_set):
            value = getattr(module, name)
            delattr(module, name)
            setattr(module, name, value)
    return network.requires_grad_(False)


def _write_torchscript(model: Model, example: Tensor, path: Path, configs: dict[str, Any]) -> None:
    """Its `forward` gives logits, and its method `with_features` gives logits and features."""
    network: Any = _traceable(model.network)

    def with_features(images: Tensor) -> tuple[Tensor, Tensor]:
        with FeatureTap(network, model.description.feature_layer) as tap:
            output = tap.read(network(images))
        return output.logits, output.features

    network.with_features = with_features
    traced = torch.jit.trace_module(network, {"forward": example, "with_features": example}, check_trace=False)
    traced.save(path, _extra_files={name: json.dumps(content) for name, content in configs.items()})
    _strip_source_records(path)


class _Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return logits_of(self.network(image))


def _as_onnx(network: nn.Module, example: Tensor) -> Any:
    program: Any = torch.onnx.export(
        _Logits(network).eval(),
        (example,),
        input_names=["image"],
        output_names=["pred"],
        dynamic_shapes={"image": {0: torch.export.Dim("batch")}},
        dynamo=True,
        verbose=False,
    )
    graph = program.model_proto
    for holder in (graph, graph.graph, *graph.graph.node, *graph.graph.value_info, *graph.graph.initializer):
        del holder.metadata_props[:]  # stack traces, with local paths
    return graph


def _run_onnx(path: Path, **inputs: np.ndarray) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it warns of an input that has a default
    return onnxruntime.InferenceSession(path, options).run(None, inputs)[0]


def _check(name: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    gap = np.abs(found - expected).max()
    if not gap <= tolerance:
        raise RunError(f"The probabilities of {name} differ from the model's by {gap:.2g}, so nothing was exported.")


def _check_serving(model: Model, path: Path, generator: torch.Generator) -> None:
    """On cases of another size than the network's, with structure at a coarse scale and noise at a fine one."""
    preprocess = model.preprocess
    shape = [round(side * scale) + 1 for side, scale in zip(preprocess.size, (1.7, 1.3, 0.7), strict=False)]
    if preprocess.keep_slices:
        shape[2] = min(shape)
    coarse = torch.rand(2, preprocess.channels, *[5] * len(shape), generator=generator)
    cases = F.interpolate(coarse, shape) + 0.2 * torch.rand(2, preprocess.channels, *shape, generator=generator)
    low, high = preprocess.window or (0, 200)
    values = (low + (high - low) * cases).numpy()
    color = takes_color(model) and preprocess.channels == 3
    affine = np.diag([*(preprocess.spacing or ()), 1.0]) if takes_spacing(model) else None
    images = torch.stack([to_unit(preprocess.compact(Scan(case, affine, color))) for case in values])
    expected = model.probabilities(model.network(transform_cases(after_reading(model.transform), images)))
    found = _run_onnx(path, image=values, **({"color": np.array(color)} if asks_if_color(model) else {}))
    _check(path.name, found, expected, SERVING_TOLERANCE)


@torch.no_grad()
def write_graphs(model: Model, folder: Path, configs: dict[str, Any]) -> None:
    """Write model.ts, model.onnx and serve.onnx, and check each against the model on a batch of another size.

    Args:
        model: on the CPU. If it has transforms of its own, it gets no serve.onnx.
        folder: the bundle's `models`.
        configs: the files that model.ts holds under extra/, by name.
    """
    import onnx

    generator = torch.Generator().manual_seed(0)
    example, other = torch.rand(5, *model.input_shape, generator=generator).split([2, 3])
    expected = model.probabilities(model.network(other))
    with _quiet():
        _write_torchscript(model, example, folder / "model.ts", configs)
        script = torch.jit.load(folder / "model.ts")
        for logits in (script(other), script.with_features(other)[0]):
            _check("model.ts", model.probabilities(logits), expected, TOLERANCE)
        graph = _as_onnx(model.network, example)
    onnx.save(graph, folder / "model.onnx")
    logits = torch.from_numpy(_run_onnx(folder / "model.onnx", image=other.numpy()))
    _check("model.onnx", model.probabilities(logits), expected, TOLERANCE)
    if not model.description.transforms:
        onnx.save(serving_graph(model, graph), folder / "serve.onnx")
        _check_serving(model, folder / "serve.onnx", generator)


def _strip_source_records(path: Path) -> None:
    """A traced module keeps the source lines that it came from, with their local paths."""
    with zipfile.ZipFile(path) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in kept.items():
            archive.writestr(name, content)
