"""Reads the kinds of value that options have, as users type them."""

import contextlib
import operator
import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from trtsub.errors import OptionError


def whole_number(option: str, value: Any, least: int, most: int | None = None) -> int:
    bounds = f"at least {least}" if most is None else f"from {least} to {most}"
    refusal = OptionError(f"{option} must be a whole number, {bounds}. Got {value!r}.")
    try:
        number = operator.index(value)
    except TypeError:
        raise refusal from None
    if isinstance(value, bool) or number < least or (most is not None and number > most):
        raise refusal
    return number


def positive_number(option: str, value: Any, most: float = sys.float_info.max) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) <= most and not isinstance(value, bool):
            return float(value)
    bound = f" and at most {most:g}" if most < sys.float_info.max else ""
    raise OptionError(f"{option} must be a number above 0{bound}. Got {value!r}.")


def size_in_bytes(option: str, value: Any) -> int:
    found = re.fullmatch(r"(\d+\.?\d*)\s*([kmg]?)(?:i?b)?", str(value).strip().lower())
    if not found:
        raise OptionError(f"{option} is a number of bytes, or a size such as 2G. Got {value!r}.")
    size = int(float(found[1]) * 1024 ** " kmg".index(found[2] or " "))
    return whole_number(option, size, least=0, most=2**62)


def words(option: str, value: Any) -> tuple[str, ...]:
    return tuple(word for each in many(value) for word in re.split(r"[,;\s]+", str(each)) if word)


def globs(option: str, value: Any) -> tuple[str, ...]:
    return tuple(filter(None, (part.strip() for e in many(value) for part in str(e).split(","))))


def yes_or_no(option: str, value: Any) -> bool:
    if np.ndim(value) or value not in (True, False):
        raise OptionError(f"{option} is True or False. Got {value!r}.")
    return bool(value)


def path_of(option: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise OptionError(f"{option} must be a path. Got {value!r}.")
    # Unlike Path's own method, this leaves "~name" as it is if there is no such user.
    return Path(os.path.expanduser(value))  # noqa: PTH111


def many(value: Any) -> tuple[Any, ...]:
    """A list of things, of which one alone is as good."""
    if value is None:
        return ()
    is_one = isinstance(value, str | os.PathLike) or not isinstance(value, Iterable)
    return (value,) if is_one else tuple(value)


def library_paths(option: str, value: Any) -> tuple[str, ...]:
    paths = [path_of(option, path).absolute() for path in many(value)]
    for path in paths:
        if not path.is_file():
            raise OptionError(f"{option} names '{path}', which is no file.")
    return tuple(map(str, paths))


@cache
def installed_plugins() -> list[EntryPoint]:
    return [*entry_points(group="trtsub.tellers"), *entry_points(group="trtsub.converters")]


def cache_folder(cache_dir: Any) -> Path | None:
    if cache_dir is False:
        return None
    if cache_dir is None or cache_dir is True:
        return platformdirs.user_cache_path("trtsub", appauthor=False)
    return path_of("cache_dir", cache_dir).absolute()
