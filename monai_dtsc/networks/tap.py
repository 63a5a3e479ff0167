"""Reading the features of a network that knows nothing of us."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from monai.data import MetaTensor
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from monai_dtsc.errors import InputError, unknown


class Output(NamedTuple):
    logits: Tensor  # (rows, classes), float32
    features: Tensor  # (rows, width), float32


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_tensor() if isinstance(tensor, MetaTensor) else tensor


def first_tensor(prediction: Any) -> Tensor:
    """The first tensor in what a network returned: MONAI's ViT returns a tuple, and transformers a mapping."""
    while not isinstance(prediction, Tensor):
        prediction = next(iter(prediction.values())) if isinstance(prediction, Mapping) else prediction[0]
    return prediction


def logits_of(prediction: Any) -> Tensor:
    return plain(first_tensor(prediction))


def as_rows(logits: Tensor) -> Tensor:
    """Logits as (rows, classes). A network may leave out the axis of a single class, or keep axes of length 1."""
    if sum(length > 1 for length in logits.shape[1:]) > 1:
        raise InputError(
            f"The network's output has shape {tuple(logits.shape[1:])} for each case. Classification needs one row of "
            "logits a case: pool the output over space. Segmentation cannot be trained."
        )
    return logits if logits.ndim == 2 else logits.reshape(-1, logits.shape[1:].numel())


def unwrap(network: nn.Module) -> nn.Module:
    """The network inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(network, DistributedDataParallel | DataParallel):
        return unwrap(network.module)
    inner = network._modules.get("_orig_mod")
    return network if inner is None else unwrap(inner)


def feature_reader(network: nn.Module, layer: str | None = None) -> tuple[str, nn.Module]:
    """The layer named, or else the network's last `Linear`, with its name."""
    modules = dict(unwrap(network).named_modules())
    if layer is None:
        layer = next((name for name in reversed(modules) if isinstance(modules[name], nn.Linear)), None)
        if layer is None:
            raise InputError("The network has no Linear layer. Set feature_layer to the layer that takes its features.")
    if layer not in modules:
        raise unknown("feature_layer", layer, modules)
    return layer, modules[layer]


class FeatureTap:
    """Keeps the input of the network's last `Linear`, or of the layer named, until `remove` or the end of `with`."""

    def __init__(self, network: nn.Module, layer: str | None = None) -> None:
        self.layer, reader = feature_reader(network, layer)
        self._features: Tensor | None = None
        self._hook = reader.register_forward_hook(self)

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        self._features = inputs[0]

    def read(self, prediction: Any) -> Output:
        """Pair the result of the pass that has just run with its features. Feature maps are averaged over space."""
        logits, features, self._features = as_rows(logits_of(prediction)), self._features, None
        if features is not None and len(features) == 1 == logits.shape[1]:  # squeeze() drops the axis of a single case
            logits = logits.T
        if features is None or len(features) != len(logits):
            raise InputError(
                f"Layer '{self.layer}' did not get one row of features a case. Set feature_layer to a layer that does, "
                "and do not call a compiled network before training starts."
            )
        features = plain(features).float()
        return Output(logits.float(), features.flatten(2).mean(dim=2) if features.ndim > 2 else features)

    def remove(self) -> None:
        self._hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
