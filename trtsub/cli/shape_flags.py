"""Reads shapes in trtexec's form, x:1x3x224x224,y:1x8, and dimensions: batch=1:4:8,past=0."""

import re
from collections.abc import Iterable
from typing import Any

from trtsub.errors import OptionError

TypedNumbers = tuple[int | float, ...]
# A name may hold colons and commas, so an entry ends at the first colon that sizes follow.
_ENTRY = re.compile(r"(.+?):([^:,]*)(?:,|\Z)", re.DOTALL)


def read_dims(texts: Iterable[str]) -> dict[str, str]:
    dims = {}
    # A comma in brackets belongs to a formula, such as Max(1, past).
    entries = (each for text in texts for each in re.split(r",(?![^(]*\))", text) if each.strip())
    for entry in entries:
        name, _, sizes = (part.strip().strip("'\"") for part in entry.rpartition("="))
        if not name:
            raise OptionError(
                f"--dim cannot read '{entry.strip()}'. Write NAME=SIZE or NAME=MIN:OPT:MAX, as in "
                "batch=1:4:8."
            )
        if name in dims:
            raise OptionError(f"--dim gives '{name}' twice.")
        dims[name] = sizes
    return dims


def read_shapes(
    fixed: Iterable[str], low: Iterable[str], opt: Iterable[str], high: Iterable[str]
) -> dict[str, tuple[TypedNumbers, TypedNumbers, TypedNumbers]]:
    """A missing opt is taken from --shapes or the max, and a missing min or max from the opt."""
    given = {"--shapes": fixed, "--min-shapes": low, "--opt-shapes": opt, "--max-shapes": high}
    plain, lows, opts, highs = (
        {name: _sizes(flag, name, text, int) for name, text in _entries(flag, texts)}
        for flag, texts in given.items()
    )
    ranges = {}
    for name in {**plain, **lows, **opts, **highs}:
        typical = opts.get(name, plain.get(name))
        if typical is None and not (name in lows and name in highs):
            raise OptionError(
                f"'{name}' needs both --min-shapes and --max-shapes, or --opt-shapes."
            )
        typical = highs[name] if typical is None else typical
        ranges[name] = lows.get(name, typical), typical, highs.get(name, typical)
    return ranges


def read_shape_values(texts: Iterable[str]) -> dict[str, Any]:
    """Each entry is NAME:MIN/OPT/MAX, or NAME:VALUES for values that never change."""
    ranges = {}
    for name, text in _entries("--shape-values", texts):
        points = [_sizes("--shape-values", name, point, _number) for point in text.split("/")]
        if len(points) not in (1, 3):
            raise OptionError(f"--shape-values of '{name}' is MIN/OPT/MAX, as in 1x8/4x8/16x8.")
        ranges[name] = points * (3 // len(points))
    return ranges


def _entries(flag: str, texts: Iterable[str]) -> list[tuple[str, str]]:
    entries: dict[str, str] = {}
    for text in texts:
        position = 0
        while text[position:].strip():
            found = _ENTRY.match(text, position)
            if found is None:
                raise OptionError(
                    f"{flag} cannot read '{text[position:].strip()}'. Write NAME:SIZES, with x "
                    "between sizes and commas between inputs, as in image:1x3x224x224,mask:1x8."
                )
            name, position = found[1].strip().strip("'\""), found.end()
            if name in entries:
                raise OptionError(f"{flag} gives '{name}' twice.")
            entries[name] = found[2]
    return list(entries.items())


def _sizes(flag: str, name: str, text: str, number: Any) -> TypedNumbers:
    if text.strip().lower() == "scalar":
        return ()
    try:
        return tuple(map(number, re.split(r"[xX*\u00d7]", text)))
    except ValueError:
        raise OptionError(
            f"{flag} of '{name}' is '{text.strip()}', and must be sizes such as 1x3x224x224."
        ) from None


def _number(text: str) -> int | float:
    return float(text) if "." in text else int(text)
