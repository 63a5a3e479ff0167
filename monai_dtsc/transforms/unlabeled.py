"""A user's own transforms, for cases that have no label."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

from monai.config import KeysCollection
from monai.transforms import Compose, Identityd, MapTransform
from monai.utils import MAX_SEED, ensure_tuple

from monai_dtsc.errors import InputError

_GUIDES = ("source_key", "label_key", "mask_key")  # the arguments by which a MONAI transform reads another key


def for_unlabeled(transform: Callable[..., Any], label_keys: KeysCollection = "label") -> Callable[..., Any]:
    """A copy of a dictionary transform, or of a `Compose`, that does all the same but for the labels.

    Any other missing key is still an error, unless a step lists it beside a label's.

    Args:
        transform: that of the labelled cases. It is left as it is.
        label_keys: the keys that unlabelled cases lack.

    Example:
        unlabeled = Dataset([{"image": file} for file in files], for_unlabeled(train_transforms))
    """
    twin = _without(copy.deepcopy(transform), ensure_tuple(label_keys))
    if isinstance(twin, Compose):  # or it would repeat the original's draws
        twin.set_random_state(int(twin.R.randint(MAX_SEED, dtype="uint32")))
    return twin


def _without(transform: Any, labels: tuple[Hashable, ...]) -> Any:
    if isinstance(transform, Compose):
        transform.transforms = tuple(_without(inner, labels) for inner in transform.transforms)
    if not isinstance(transform, MapTransform):
        return transform
    if all(key in labels for key in transform.keys):
        return Identityd(transform.keys, allow_missing_keys=True)  # it keeps the step's place in a OneOf
    for guide in _GUIDES:
        if getattr(transform, guide, None) in labels:
            raise InputError(
                f"{type(transform).__name__} changes the image by its {guide} '{getattr(transform, guide)}', which "
                f"unlabelled cases lack. Set its {guide} to a key that all cases have, or remove it."
            )
    if any(key in labels for key in transform.keys):
        transform.allow_missing_keys = True
    # A user's own class may ignore that. Only the last keys can go, since other arguments follow the keys' order.
    while transform.keys[-1] in labels and not type(transform).__module__.startswith("monai."):
        transform.keys = transform.keys[:-1]
    return transform
