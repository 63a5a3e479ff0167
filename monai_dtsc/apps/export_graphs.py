"""A model's network as TorchScript and ONNX."""

import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_dtsc.errors import RunError
from monai_dtsc.model.trained import Model
from monai_dtsc.networks import logits_of

TOLERANCE = 1e-4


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


class _Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return logits_of(self.network(image))


@torch.no_grad()
def write_graphs(model: Model, folder: Path) -> None:
    """TorchScript and ONNX, each checked against the network on a batch of another size."""
    import onnx
    import onnxruntime

    network = _Logits(model.network).eval()
    generator = torch.Generator().manual_seed(0)
    example, other = torch.rand(5, *model.input_shape, generator=generator).split([2, 3])
    with _quiet():
        traced = torch.jit.trace(network, example, check_trace=False)
        traced.save(folder / "model.ts")
        _strip_source_records(folder / "model.ts")
        shapes = {"image": {0: torch.export.Dim("batch")}}
        program: Any = torch.onnx.export(
            network,
            (example,),
            input_names=["image"],
            output_names=["pred"],
            dynamic_shapes=shapes,
            dynamo=True,
            verbose=False,
        )
        graph = program.model_proto
        for holder in (graph, graph.graph, *graph.graph.node, *graph.graph.value_info, *graph.graph.initializer):
            del holder.metadata_props[:]  # stack traces, with local paths
        onnx.save(graph, folder / "model.onnx")
        results = {
            "TorchScript": torch.jit.load(folder / "model.ts")(other),
            "ONNX": torch.from_numpy(
                onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"image": other.numpy()})[0]
            ),
        }
    for name, logits in results.items():
        gap = np.abs(model.probabilities(logits) - model.probabilities(network(other))).max()
        if not gap <= TOLERANCE:
            raise RunError(f"The {name} copy differs from the network by {gap:.2g}, so nothing was exported.")


def _strip_source_records(path: Path) -> None:
    """A traced module keeps the source lines that it came from, with their local paths."""
    with zipfile.ZipFile(path) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in kept.items():
            archive.writestr(name, content)
