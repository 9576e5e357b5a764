"""Guesses at ranges from the names of a model's dimensions."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from trtsub.requests.feeds import Port
from trtsub.shapes.ranges.dimensions import Dimensions, MinOptMax, formula_in, labels_of
from trtsub.shapes.ranges.formulas import Formula
from trtsub.shapes.ranges.input_ranges import Given, Range, sizes_by_label

_BATCH, _ONE = (1, 1, 4), (1, 1, 1)
# For a dimension that is neither a batch nor a cache, in the order in which they are tried.
_LENGTHS = (32, 128, 512), (8, 32, 64), (224, 224, 224), _ONE
_TOKENS, _PAST = (1, 32, 128), (0, 128, 384)
# PyTorch's exporter may give each layer's cache a name of its own. Globs are shorter then.
_MOST_NAMES = 12
_BLANK = re.compile(r"(?i)[^a-z]*|none|unk|dyn|dynamic")


def guesses_by_name(
    lacking: Sequence[Port], ports: Sequence[Port], given: Given
) -> Iterator[Given]:
    """Ranges that might fit the model, with the likeliest first."""
    unnamed = [port for port in lacking if port.shape is None or any(map(_is_blank, port.shape))]
    labels = [each for each in labels_of(lacking) if not _is_blank(each)]
    names = [name for name in _free_names(labels, given.dims) if name not in given.dims]
    unnamed = list(lacking) if len(names) > _MOST_NAMES else unnamed
    shown = set(_free_names(labels_of(p for p in lacking if p not in unnamed), given.dims))
    leading = {port.shape[0] for port in ports if port.shape and len(port.shape) > 1}
    batches = [name for name in names if name in leading or "batch" in name.lower()]
    pasts = [name for name in names if name not in batches and re.search("(?i)past|cache", name)]
    known = sizes_by_label(ports, given.shapes)

    def usual(name: str, length: MinOptMax, past: MinOptMax) -> MinOptMax:
        if name in batches or name in pasts:
            return _BATCH if name in batches else past
        return (3, 3, 3) if "channel" in name.lower() else length

    def offer(length: MinOptMax, past: MinOptMax, sums: Mapping[str, Formula]) -> Given:
        sizes = {name: known.get(name) or usual(name, length, past) for name in names}
        dims: Dimensions = {name: sizes[name] for name in names if name in shown} | dict(sums)
        sizes |= {name: each for name, each in given.dims.items() if isinstance(each, tuple)}
        return Given(dims, {port.name: _shape(port, sizes, length) for port in unnamed})

    if pasts or any(re.search("(?i)past|cache", name) for name in given.dims):
        lengths = [n for n in _free_names(labels_of(ports), given.dims) if n not in leading]
        for sums in _sums(labels, lengths, given.dims):
            yield offer(_TOKENS, _PAST, sums)
        yield offer(_TOKENS, (0, 0, 0), {})
    for length in _LENGTHS:
        yield offer(length, _PAST, {})


def _sums(
    labels: Sequence[str], lengths: Sequence[str], dims: Dimensions
) -> Iterator[dict[str, Formula]]:
    """A decoder's mask is as long as its cache and its new tokens, whatever it is called.

    Optimum calls it `past_sequence_length + 1`, which holds only for one new token.
    """
    pasts = [name for name in lengths if re.search("(?i)past|cache", name)]
    tokens = [name for name in lengths if not re.search("(?i)past|cache|total|encoder", name)]
    found = [
        (bool(re.search(r"(?i)total|\+ *1$", label)), {label: formula})
        for label, past, new in itertools.product(labels, pasts, tokens)
        if label not in (past, new, *dims) and (formula := Formula.parse(f"{past}+{new}"))
    ]
    yield from (sums for is_likely, sums in found if is_likely)
    yield {}
    yield from (sums for is_likely, sums in found if not is_likely)


def _free_names(labels: Sequence[str], dims: Dimensions) -> list[str]:
    """Those that the labels follow from. `batch-size` is one name, and no subtraction."""
    names: list[str] = []
    for label in labels:
        formula = None if label in dims else formula_in(label)
        if formula and re.fullmatch(r"[a-zA-Z_/-]+", label) and not {*formula.names} & {*labels}:
            formula = None
        names += formula.names if formula else [label]
    return list(dict.fromkeys(names))


def _is_blank(label: int | str | None) -> bool:
    return label is None or (isinstance(label, str) and _BLANK.fullmatch(label) is not None)


def _shape(port: Port, sizes: Mapping[str, MinOptMax], length: MinOptMax) -> Range:
    def along(axis: int, label: int | str | None) -> Sequence[int]:
        if isinstance(label, int):
            return label, label, label
        formula = formula_in(label or "")
        if formula and label not in sizes and sizes.keys() >= {*formula.names}:
            return formula.at(sizes).astype(int).tolist()  # type: ignore[no-any-return]
        return sizes.get(label or "") or (length if axis else _BATCH)

    axes = itertools.starmap(along, enumerate(port.shape or [None]))
    return Range(tuple(zip(*axes, strict=True)), "shapes")
