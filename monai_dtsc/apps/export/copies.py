"""The bundle's `scripts` package: copies of our own modules, so that it reads and decides exactly as we do."""

import re
from pathlib import Path

import monai_dtsc

_ENTRY = "monai_dtsc.apps.export.scripts"
_IMPORT = re.compile(r"^( *from )(monai_dtsc[\w.]*)(?= import )", re.MULTILINE)


def _source(module: str) -> str:
    place = Path(monai_dtsc.__file__).parent.joinpath(*module.split(".")[1:])
    return (place / "__init__.py" if place.is_dir() else place.with_suffix(".py")).read_text(encoding="utf-8")


def _renamed(module: str) -> str:
    return "scripts" + module.removeprefix(_ENTRY).removeprefix("monai_dtsc")


def script_files() -> dict[str, str]:
    """By path in the bundle: our `scripts` and all that it imports, with only the package's name changed."""
    sources, waiting = {}, [_ENTRY]
    while waiting:
        module = waiting.pop()
        if module not in sources:
            sources[module] = _source(module)
            waiting += [imported for _, imported in _IMPORT.findall(sources[module])]
    files = {}
    for module, source in sources.items():
        path = _renamed(module).replace(".", "/") + ("/__init__.py" if module == _ENTRY else ".py")
        files[path] = _IMPORT.sub(lambda match: match[1] + _renamed(match[2]), source)
    return {f"{Path(path).parent.as_posix()}/__init__.py": "" for path in files} | files
