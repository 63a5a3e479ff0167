"""Files of weights, and finding a backbone in the checkpoints that other programs write."""

import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from monai_dtsc.errors import InputError, some

log = logging.getLogger(__name__)
State = dict[str, Tensor]

MAX_PREFIXES = 6  # each one that is tried builds the backbone
_SECOND_COPIES = ("student", "encoder_k", "momentum", "target", "ema")  # DINO is used through its teacher
_OPTIONAL = ("num_batches_tracked", "mask_token")  # neither has a part in any output
_AFTER_POOLING = ("head.norm.", "fc_norm.", "pooler.layernorm.")  # self-supervised training often has no such layer


class _Skipped:
    """Stands in for any object beside the tensors, such as a run's arguments, so that its code is never run."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _tensors(stored: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(stored, Tensor):
        yield prefix.removesuffix("."), stored
    elif isinstance(stored, Mapping):
        for key, value in stored.items():
            yield from _tensors(value, f"{prefix}{key}.")


def read_weights(path: Path) -> dict[str, Any]:
    """The dictionary in a file. No code in the file is run."""
    from safetensors.torch import load_file

    try:
        return dict(load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True))
    except Exception as error:
        raise InputError(f"Cannot read weights from {path}. Give a state dict, as .safetensors or .pt.") from error


def _read_checkpoint(path: Path) -> State:
    """All tensors in a file, by name. The keys of nested dictionaries are joined with dots."""
    try:
        others = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:  # it is in another format, or damaged, which reading it will tell
        others = []
    with torch.serialization.safe_globals([Namespace, *((_Skipped, name) for name in others)]):
        return dict(_tensors(read_weights(path)))


def _numbered_as_named(state: State, names: Collection[str]) -> State:
    """Undo `Sequential(*network.children())`, which gives a network's parts numbers in place of their names."""
    numbers, parts = (list(dict.fromkeys(key.partition(".")[0] for key in keys)) for keys in (state, names))
    if len(numbers) != len(parts) or not all(number.isdigit() for number in numbers):
        return state
    renamed = dict(zip(sorted(numbers, key=int), parts, strict=True))
    return {renamed[key.partition(".")[0]] + "".join(key.partition(".")[1:]): value for key, value in state.items()}


def _candidates(state: State, names: Collection[str]) -> list[tuple[str, State]]:
    """The prefixes under which a network with these `names` may lie, the likeliest first, each with its tensors."""
    counts = Counter(key[: place + 1] for key in state for place, letter in enumerate(key) if letter == ".")
    found = {}
    for prefix in ["", *(prefix for prefix, count in counts.items() if count >= len(names) / 2)]:
        inner = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        found[prefix] = _numbered_as_named(inner, names)

    def rank(prefix: str) -> tuple[int, bool]:
        return -sum(name in found[prefix] for name in names), any(word in prefix for word in _SECOND_COPIES)

    return [(prefix, found[prefix]) for prefix in sorted(found, key=rank)[:MAX_PREFIXES]]


@contextmanager
def _load_results() -> Iterator[dict[nn.Module, Any]]:
    """What `load_state_dict` returns, for each network that is built inside. timm loads leniently and drops it."""
    results: dict[nn.Module, Any] = {}
    with ExitStack() as hooks:

        def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(results.__setitem__))

        hooks.enter_context(register_module_module_registration_hook(watch))
        yield results


def _learned(network: nn.Module) -> dict[str, None]:
    """The names of the tensors that a file must fill, in order."""
    return dict.fromkeys(name for name in network.state_dict() if not name.endswith(_OPTIONAL))


def misfit(network: nn.Module, missing: list[str], unexpected: list[str]) -> str | None:
    """Why a load does not count, if it does not: the backbone has gaps, or the file's network has more layers."""
    names = _learned(network)
    if gaps := [name for name in missing if name in names and not name.startswith(_AFTER_POOLING)]:
        return f"it leaves {len(gaps)} of the {len(names)} tensors unfilled: {some(gaps)}"
    classifier = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    heads = {name.partition(".")[0] for name in ([classifier] if isinstance(classifier, str) else classifier)}
    trunk = {name.partition(".")[0] for name in names} - heads
    extra = [key for key in unexpected if key.partition(".")[0] in trunk and key.endswith((".weight", ".gamma"))]
    return f"it has layers that the backbone lacks: {some(extra)}" if extra else None


def build_from_file(build: Callable[[State | None], nn.Module], path: Path, backbone: str) -> nn.Module:
    """A backbone with the weights in `path`, wherever the file keeps them, as under "module.encoder_q.".

    Args:
        build: makes the backbone, and loads a state dict into it if it is given one.
        path: a state dict, or a checkpoint that holds one.
        backbone: its name, for messages.
    """
    state, random_state, problems = _read_checkpoint(path), torch.get_rng_state(), []
    names = _learned(build(None))
    for prefix, tensors in _candidates(state, names):
        torch.set_rng_state(random_state)  # so that the file's layout does not change what is drawn afterwards
        try:
            with _load_results() as results:
                network = build(tensors)
            missing, unexpected = results[network]
        except (RuntimeError, KeyError, ValueError, AssertionError, AttributeError, IndexError) as error:
            problems.append(" ".join(str(error).split())[:200])
            continue
        if problem := misfit(network, missing, unexpected):
            problems.append(problem)
            continue
        source = f"'{prefix[:-1]}' in {path}" if prefix else path
        log.info(f"Loaded {len(names.keys() - missing)} of the {len(names)} tensors of {backbone} from {source}.")
        return network
    raise InputError(
        f"weights: {path} does not fit backbone '{backbone}' ({problems[0]}). "
        "Set backbone to the network that the file is for."
    )
