"""`--config`: the options of `compile` and `explain`, from a TOML file."""

import contextlib
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trtsub.checks.compare.metrics import read_metric
from trtsub.checks.compare.tolerances import read_tolerance
from trtsub.compiler.options import Options
from trtsub.compiler.plugins import plugin_names
from trtsub.errors import OptionError, listing

_RANGES = "dims", "shapes", "shape_values"
_PATHS = "samples", "scales", "save_scales", "cache_dir", "op_libraries", "plugin_libraries"
# The flags that are not named as their options are.
_FLAGS = {"dim": "dims", "op_library": "op_libraries", "plugin_library": "plugin_libraries"}


def with_config(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The file's options under the flags, which replace a table's entries one by one."""
    options = _read(path)
    for key, value in flags.items():
        if key in _RANGES:
            for profile in options.get("profiles", {}).values():
                profile[key] = _without(profile.get(key, {}), value)
            value = _without(options.get(key, {}), value) | value
        elif key == "tolerance":
            value = read_tolerance(key, options.get(key)) | read_tolerance(key, value)
        options[key] = value
    return options


@contextlib.contextmanager
def naming_config(path: Path) -> Iterator[None]:
    """For the faults that show only once the model is read, when the file may be forgotten."""
    try:
        yield
    except OptionError as error:
        keys = listing(map(_spelled, _load(path)))
        raise OptionError(f"{error}\nThe file '{path}' sets {keys}.") from error


def _load(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise OptionError(f"Cannot read the config '{path}': {error.strerror}.") from error
    except UnicodeError as error:
        raise OptionError(f"The config '{path}' is not UTF-8, as TOML must be.") from error
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f"The config '{path}' is not valid TOML: {error}.") from error


def _read(path: Path) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for typed, value in _load(path).items():
        try:
            _add(options, typed, value, path.parent)
            key = _spelled(typed)
            Options.read({key: options[key]})
        except OptionError as error:
            raise OptionError(f"In '{path}', at the key '{typed}': {error}") from error
    return options


def _add(options: dict[str, Any], typed: str, value: Any, folder: Path) -> None:
    key = _spelled(typed)
    if key in options:
        raise OptionError(f"{key} is given twice.")
    if key in _RANGES and not isinstance(value, dict):
        raise OptionError(f"{key} is a table, with a range under each name.")
    if key in _PATHS:
        value = _beside(folder, value)
    elif key in (*_RANGES, "tolerance") and isinstance(value, dict):
        value = dict(_dotted(value))
    elif key == "plugin":
        value = plugin_names(value, folder)
    elif key == "metric":
        value = read_metric(key, value, folder)
    elif key == "profiles" and isinstance(value, dict):
        value = {name: _profile(each, folder) for name, each in value.items()}
    options[key] = value


def _profile(table: Any, folder: Path) -> Any:
    if not isinstance(table, dict):
        return table
    options: dict[str, Any] = {}
    for typed, value in table.items():
        _add(options, typed, value, folder)
    return options


def _spelled(key: str) -> str:
    plain = re.sub(r"[-\s]+", "_", key.strip("- ").lower())
    return _FLAGS.get(plain, plain)


def _beside(folder: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_beside(folder, each) for each in value]
    return folder / Path(value).expanduser() if isinstance(value, str) else value


def _dotted(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """To TOML, a bare `past.0.key` is three nested tables."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{rest}", each) for rest, each in _dotted(value))
        else:
            yield name, value


def _without(table: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    taken = {"".join(name.split()) for name in names}
    return {name: each for name, each in table.items() if "".join(name.split()) not in taken}
