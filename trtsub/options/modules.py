"""Finds and loads a user's Python code, which an option names as a module or as a file."""

import importlib
import runpy
from pathlib import Path
from typing import Any


def located(name: str, folder: Path = Path()) -> str:
    """A file's whole path, which any process can load. Otherwise the name, as a module's."""
    files = Path(name).expanduser(), Path(f"{name.replace('.', '/')}.py")
    return next((str((folder / e).absolute()) for e in files if (folder / e).is_file()), name)


def imported(name: str) -> dict[str, Any]:
    """The global names of a module or a file."""
    if Path(name).is_file():
        return runpy.run_path(name, run_name=Path(name).stem)
    if name.endswith(".py"):
        raise FileNotFoundError(f"there is no file '{name}'")
    return vars(importlib.import_module(name))
