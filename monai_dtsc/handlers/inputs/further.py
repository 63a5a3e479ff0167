"""What a network takes for each case besides its image, such as clinical values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from monai_dtsc.errors import InputError
from monai_dtsc.handlers.inputs.batches import Place, image_place, images_of, with_entries
from monai_dtsc.networks.tap import plain

Column = Tensor | Sequence[str]  # one row for each case
Columns = dict[Place, Column]


def _is_text(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and all(isinstance(row, str) for row in entry)


def _columns(entry: Any, rows: int, place: Place = ()) -> Iterator[tuple[Place, Column]]:
    """Everything in a batch that has one row for each case."""
    if isinstance(entry, Tensor):
        if entry.shape[:1] == (rows,):
            yield place, plain(entry)
    elif _is_text(entry):
        if len(entry) == rows:
            yield place, entry
    elif isinstance(entry, Mapping | list | tuple):
        for key, inner in entry.items() if isinstance(entry, Mapping) else enumerate(entry):
            yield from _columns(inner, rows, (*place, key))


def _joined(columns: Sequence[Any]) -> Column:
    if isinstance(columns[0], Tensor):
        return torch.cat([column.to(columns[0].device) for column in columns])
    return [row for column in columns for row in column]


def select(columns: Columns, rows: Sequence[slice]) -> Columns:
    """These rows of each column, one slice after the other."""
    return {place: _joined([column[part] for part in rows]) for place, column in columns.items()}


def _written(place: Place) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in place)


def _keys(place: Place) -> Place:
    """The place within a dictionary, wherever that stands in a tuple. It is empty for a plain entry of a tuple."""
    return tuple(dropwhile(lambda key: isinstance(key, int), place))


def _row_shape(column: Column) -> tuple[int, ...] | str:
    return tuple(column.shape[1:]) if isinstance(column, Tensor) else "text"


def _shapes(prepared: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in tree_leaves(prepared)]


class _Trial:
    """The trainer's `prepare_batch`, on three copies of a batch's first case with some columns changed."""

    def __init__(self, batch: Any, columns: Columns, prepare: Callable[[Any], Any]) -> None:
        self.batch, self.columns, self.prepare = batch, select(columns, [slice(1)] * 3), prepare

    def _prepared(self, changes: Columns) -> tuple[Any, Any] | None:
        """All that the network gets, and the labels. It is None if the changed columns do not fit the others."""
        try:
            inputs, labels, *rest = self.prepare(with_entries(self.batch, self.columns | changes))
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError, AssertionError):
            return None
        return [inputs, rest], labels

    def shapes(self, shorter: Sequence[Place] = ()) -> tuple[list[Any], list[Any]] | None:
        """Those of the network's input and of the labels, when these columns have only two rows."""
        prepared = self._prepared({place: self.columns[place][:2] for place in shorter})
        return None if prepared is None else (_shapes(prepared[0]), _shapes(prepared[1]))

    def changes_labels(self, place: Place) -> bool:
        """Whether the labels differ between a column of zeros and one of ones."""
        column = self.columns[place]
        if not isinstance(column, Tensor):
            return False
        first, second = (self._prepared({place: torch.full_like(column, value)}) for value in (0, 1))
        if first is None or second is None:
            return False
        pairs = zip(tree_leaves(first[1]), tree_leaves(second[1]), strict=True)
        return any(isinstance(one, Tensor) and not one.nan_to_num().equal(other.nan_to_num()) for one, other in pairs)


@dataclass(frozen=True)
class FurtherInputs:
    """Where a batch holds the network's further inputs. It is false if there are none.

    Args:
        shapes: of one row of each further input, by its place in a labelled batch.
        places: of all columns of a labelled batch, in order.
        labels: those of them that hold labels.
    """

    shapes: dict[Place, tuple[int, ...] | str] = field(default_factory=dict)
    places: Sequence[Place] = ()
    labels: Sequence[Place] = ()

    def __bool__(self) -> bool:
        return bool(self.shapes)

    @classmethod
    def find(cls, batch: Any, image_key: str, prepare: Callable[[Any], Any]) -> Self:
        """Ask the trainer's `prepare_batch`: a column reaches the network if its length changes the network's input."""
        images, images_at = images_of(batch, image_key), image_place(batch, image_key)
        columns = dict(_columns(batch, len(images)))
        trial, others = _Trial(batch, columns, prepare), [place for place in columns if place != images_at]
        whole, images_alone = trial.shapes(), trial.shapes(others)
        if whole is None or (images_alone is not None and images_alone[0] == whole[0]):
            return cls()
        taken: list[Place] = []
        labels: list[Place] = []
        for place in others:
            changed = trial.shapes([place])
            if changed is None:  # it is joined with another column
                (labels if trial.changes_labels(place) else taken).append(place)
                continue
            if changed[0] != whole[0]:
                taken.append(place)
            if changed[1] != whole[1]:
                labels.append(place)
        found = cls({place: _row_shape(columns[place]) for place in taken}, list(columns), labels)
        found._check(images)
        return found

    def _check(self, images: Tensor) -> None:
        for place, shape in self.shapes.items():
            if list(self.labels) == [place]:
                raise InputError(
                    f"The network takes the labels, {_written(place)}, as an input, and unlabelled cases have none. "
                    "Move that part of the network into the loss."
                )
            if images.ndim > 3 and shape[2 - images.ndim :] == tuple(images.shape[2:]):
                raise InputError(
                    f"The network takes a second image, {_written(place)}, which would not move with the first in a "
                    "view. Stack the two as channels of one image, as ConcatItemsd does, and split them in the network."
                )

    def joined(self, batches: Sequence[Any], image_key: str) -> Columns:
        """The further inputs of all the batches' rows."""
        each = [self._read(batch, image_key) for batch in batches]
        return {place: _joined([columns[place] for columns in each]) for place in self.shapes}

    def _read(self, batch: Any, image_key: str) -> Columns:
        columns = dict(_columns(batch, len(images_of(batch, image_key))))
        by_keys = {_keys(place): column for place, column in columns.items()}
        by_order = dict(zip(self._order(len(columns)), columns.values(), strict=False))
        found = {}
        for place, shape in self.shapes.items():
            column = by_keys.get(_keys(place)) if _keys(place) else by_order.get(place)
            if column is None:
                raise InputError(
                    f"The network takes {_written(place)}, and the batches of unlabeled_loader do not have it. Give "
                    "each unlabelled case its own values: all that a labelled case holds, but for the label."
                )
            if _row_shape(column) != shape:
                raise InputError(
                    f"{_written(place)} is {shape} for a labelled case, and {_row_shape(column)} for an unlabelled "
                    "one. Give both loaders the same preprocessing."
                )
            found[place] = column
        return found

    def _order(self, count: int) -> Sequence[Place]:
        """What the `count` columns of a tuple are, where that is certain. Its labels may be left out."""
        unlabeled = [place for place in self.places if place not in self.labels]
        for order in (self.places, unlabeled):
            if len(order) == count:
                return order
        return self.places[: self.places.index(self.labels[0])] if self.labels else self.places
