"""State for handlers that build their pieces only once training is under way."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ignite.engine import Engine

T = TypeVar("T")


class StatefulHandler:
    """A handler with a `state_dict`. State loaded before a piece exists is held until that piece is built."""

    def __init__(self) -> None:
        self.pieces: dict[str, Any] = {}
        self._held: dict[str, Any] = {}

    def attach(self, engine: Engine) -> None:
        """Register for the trainer's events."""

    def keep(self, name: str, piece: T) -> T:
        """Make `piece`, which has a `state_dict`, part of this handler's state."""
        self.pieces[name] = piece
        if name in self._held:
            self.pieces[name].load_state_dict(self._held.pop(name))
        return piece

    def release(self) -> None:
        """Free everything, for the rest of the run."""
        self.pieces.clear()
        self._held.clear()

    def state_dict(self) -> dict[str, Any]:
        return self._held | {name: piece.state_dict() for name, piece in self.pieces.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._held = dict(state)
        for name, piece in self.pieces.items():
            self.keep(name, piece)
