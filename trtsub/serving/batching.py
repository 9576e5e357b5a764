"""Joins requests along their first axis, and splits the answer, for Ray and for Triton."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.bundle.manifest import Manifest
from trtsub.errors import Error, RequestError
from trtsub.requests.feeds import Port
from trtsub.values import Value

Arrays = dict[str, Any]


def port_without_a_batch_axis(manifest: Manifest) -> Port | None:
    ports = (*manifest.inputs, *manifest.outputs)
    return next((p for p in ports if not p.shape or isinstance(p.shape[0], int)), None)


def groups(feeds: Sequence[Arrays], most_rows: int) -> list[list[int]]:
    """The requests that can be joined: alike but for their rows, and together within the limit."""
    alike: dict[Any, list[list[int]]] = defaultdict(list)
    for number, feed in enumerate(feeds):
        lengths = {np.shape(each)[:1] for each in feed.values()}
        has_rows = len(lengths) == 1 and () not in lengths
        key = tuple(sorted((n, np.shape(a)[1:]) for n, a in feed.items())) if has_rows else number
        found = alike[key]
        if found and sum(_rows(feeds[n]) for n in (*found[-1], number)) <= most_rows:
            found[-1].append(number)
        else:
            found.append([number])
    return [group for found in alike.values() for group in found]


def run_group(
    run: Callable[[Arrays], Arrays], feeds: Sequence[Arrays], group: Sequence[int]
) -> dict[int, Arrays | Error]:
    """The answer to each request of one of `groups`, by its number."""
    try:
        answers = _run_joined(run, [feeds[number] for number in group])
        return dict(zip(group, answers, strict=True))
    except Error as error:
        if len(group) == 1:
            return {group[0]: error}
    # One request that fails must not fail the others.
    return {number: run_group(run, feeds, [number])[number] for number in group}


def _run_joined(run: Callable[[Arrays], Arrays], feeds: Sequence[Arrays]) -> list[Arrays]:
    if len(feeds) == 1:
        return [run(feeds[0])]
    joined = run({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    edges = list(itertools.accumulate(map(_rows, feeds), initial=0))
    if any(len(each) != edges[-1] for each in joined.values()):
        raise RequestError("An output does not have one row for each row of the inputs.")
    return [{n: a[i:j] for n, a in joined.items()} for i, j in itertools.pairwise(edges)]


def _rows(feed: Mapping[str, Value]) -> int:
    return len(next(iter(feed.values())))
