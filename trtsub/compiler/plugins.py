"""Finds users' tellers and converters: in a module, and through entry points."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from trtsub.converters import Converter
from trtsub.errors import OptionError
from trtsub.options.modules import imported, located
from trtsub.options.readers import installed_plugins, many
from trtsub.tellers import Teller

Plugins = tuple[tuple[Teller, ...], tuple[Converter, ...]]


def instances(option: str, value: Any, kind: type) -> tuple[Any, ...]:
    given = many(value)
    for each in given:
        if not isinstance(each, kind):
            raise OptionError(f"{option} takes instances of {kind.__name__}. Got {each!r}.")
        if isinstance(each, Converter) and not each.ops:
            raise OptionError(f"The converter {type(each).__name__} names no op in its `ops`.")
    return given


def all_plugins(names: Iterable[str]) -> Plugins:
    """The tellers and converters of the named modules or files, and then the installed ones."""
    named = (_contents(name, partial(imported, name)) for name in names)
    installed = (_contents(point.value, point.load) for point in installed_plugins())
    return _sorted(each for found in (*named, *installed) for each in found)


def plugin_names(given: Any, folder: Path = Path()) -> tuple[str, ...]:
    """Each is a module's name, or else a file's whole path, which any process can load."""
    return tuple(located(str(each), folder) for each in many(given))


def _contents(label: str, load: Callable[[], Any]) -> list[Any]:
    """The instances that a plugin holds, and one of each of its own classes that has none."""
    try:
        loaded = load()
        names = vars(loaded) if isinstance(loaded, ModuleType) else loaded
        is_module = isinstance(names, dict)
        public = [v for k, v in names.items() if k[0] != "_"] if is_module else [loaded]
        values = [each for v in public for each in (v if isinstance(v, list | tuple) else [v])]
        found = {id(each): each for each in values if isinstance(each, Teller | Converter)}
        made = [
            each()
            for each in values
            if inspect.isclass(each)
            and issubclass(each, Teller | Converter)
            and not inspect.isabstract(each)
            and (not is_module or each.__module__ == names["__name__"])
            and not any(isinstance(instance, each) for instance in found.values())
        ]
    except Exception as error:
        raise OptionError(
            f"The plugin '{label}' does not load: {type(error).__name__}: {error}"
        ) from error
    if not found and not made:
        raise OptionError(f"The plugin '{label}' defines no Teller or Converter.")
    return [*found.values(), *made]


def _sorted(plugins: Iterable[Any]) -> Plugins:
    found = list(plugins)
    return (
        tuple(each for each in found if isinstance(each, Teller)),
        tuple(each for each in found if isinstance(each, Converter)),
    )
