"""Errors that a user can act on, and the wording that they share."""

import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from types import TracebackType


class InputError(ValueError):
    """A file or a key is wrong. The message says which, and what to do."""


class RunError(RuntimeError):
    """A run cannot go on. The message says why, and what was kept."""


def some(items: Iterable[object], limit: int = 3) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:limit]) + (f" (and {len(texts) - limit} more)" if len(texts) > limit else "")


def option(key: str, value: object) -> str:
    """A key and its value as they are typed in a shell, for a remedy that can be pasted."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.fullmatch(r"\w+", text):
        return f"--{key} {text}"
    return f"--{key} {shlex.quote(text)}" if re.search(r'["$`!\\]', text) else f'--{key} "{text}"'


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not one of `known`."""
    names = sorted(known)
    close = get_close_matches(name, names, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"Choose from: {some(names, 30)}."
    return InputError(f"Unknown {what} '{name}'. {hint}")


def reason_for(error: Exception) -> str:
    """Why a file cannot be read, in a line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError) else f"cannot be read ({text[-160:] or type(error).__name__})"


def own_error(error: BaseException | None) -> InputError | RunError | None:
    """Our own error behind `error`, since MONAI wraps whatever a config raises."""
    while error is not None and not isinstance(error, InputError | RunError):
        error = error.__cause__
    return error


@contextmanager
def own_errors() -> Iterator[None]:
    """Raise our own errors as they were raised, without MONAI's wrapping."""
    try:
        yield
    except Exception as error:
        cause = own_error(error)
        if cause is None or cause is error:
            raise
        raise cause from cause.__cause__


def _print_briefly(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """MONAI buries an error under several tracebacks. Print only the message where it is one of ours."""
    if cause := own_error(error):
        print(f"\nError: {cause}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)


def is_monais_command() -> bool:
    """Whether this process was started as `python -m monai.bundle`."""
    program = getattr(sys.modules["__main__"], "__spec__", None)
    return program is not None and program.name == "monai.bundle.__main__"


def print_errors_briefly() -> None:
    """Under MONAI's command only, since any other program has its own way with errors."""
    if is_monais_command():
        sys.excepthook = _print_briefly
