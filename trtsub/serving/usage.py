"""What the sessions of a program were asked, for `trtsub exec` to tell at its end."""

import itertools
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.runtime.dispatch import Results, Wanted
from trtsub.serving.session import InferenceSession

_MOST_SHAPES = 4096


class Usage:
    def __init__(self, session: InferenceSession, model: Any) -> None:
        self.supply = session._supply
        self.model = Path("model.onnx" if isinstance(model, bytes) else model)
        declared = {each.name: each.shape for each in session.get_inputs()}
        self.dynamic = {n: s for n, s in declared.items() if any(type(d) is not int for d in s)}
        self.shapes: dict[tuple[tuple[int, ...], ...], None] = {}

    def note(self, feed: Mapping[str, Any]) -> None:
        try:
            shapes = tuple([feed[name].shape for name in self.dynamic])
        except AttributeError:
            shapes = tuple(np.shape(feed[name]) for name in self.dynamic)
        if len(self.shapes) < _MOST_SHAPES:
            self.shapes[shapes] = None

    def summary(self, flags: Sequence[str], has_ranges: bool) -> Iterator[str]:
        supply, served, total = self.supply, 0.0, self.supply.unserved
        for each in supply.history:
            engines = [s for s in each.session.stats().values() if s["kind"] == "engine"]
            runs = sum(s["engine_runs"] for s in engines)
            served += each.requests * runs / max(1, runs + sum(s["cpu_runs"] for s in engines))
            total += each.requests
        share = served / max(1, total)
        yield f"{supply.name}: engines served {served:.0f} of {total} requests ({share:.0%})."
        if total and not self.model.is_dir():
            output = self.model.with_suffix(".trtsub").name
            words = ["trtsub", "compile", str(self.model), "-o", output, *flags]
            yield f"  {shlex.join([*words, *(() if has_ranges else self._range_flags())])}"

    def _range_flags(self) -> Iterator[str]:
        seen = [each for each in self.shapes if all(isinstance(s, tuple) for s in each)]
        if not self.dynamic or len({tuple(map(len, each)) for each in seen}) != 1:
            return
        table = np.array([np.concatenate(each) for each in seen], int)
        points = _ends(table)
        edges = np.cumsum([len(shape) for shape in seen[0]])[:-1]
        shapes = [dict(zip(self.dynamic, np.split(each, edges), strict=True)) for each in points]
        named: dict[Any, set[str]] = {}
        for name, declared in self.dynamic.items():
            for axis, label in enumerate(declared):
                if type(label) is not int:
                    span = ":".join(str(each[name][axis]) for each in shapes)
                    named.setdefault(label, set()).add(span)
        if None not in named and all(len(spans) == 1 for spans in named.values()):
            for label, (span,) in named.items():
                yield from ("--dim", f"{label}={span}")
            return
        for flag, point in zip(("min", "opt", "max"), shapes, strict=True):
            entries = (f"{name}:{'x'.join(map(str, shape))}" for name, shape in point.items())
            yield from (f"--{flag}-shapes", ",".join(entries))


def _ends(table: Any) -> Any:
    """The min, opt and max of each column. One that is the sum of two others stays so."""
    middle = table[np.argsort(table.sum(axis=1))[len(table) // 2]]
    points = np.array([table.min(axis=0), middle, table.max(axis=0)])
    varying = [n for n in np.unique(table, axis=1, return_index=True)[1] if np.ptp(table[:, n])]
    for one, other in itertools.combinations(varying, 2):
        sums = (table == table[:, [one]] + table[:, [other]]).all(axis=0)
        points[:, sums] = points[:, [one]] + points[:, [other]]
    return points


def watched_sessions(usages: list[Usage]) -> type[InferenceSession]:
    class Watched(InferenceSession):
        def __init__(self, path_or_bytes: Any, *arguments: Any, **options: Any) -> None:
            super().__init__(path_or_bytes, *arguments, **options)
            self._usage = Usage(self, path_or_bytes)
            usages.append(self._usage)

        def _request(self, output_names: Any, input_feed: Any, run_options: Any) -> list[Any]:
            outputs = super()._request(output_names, input_feed, run_options)
            self._usage.note(input_feed)
            return outputs

        def _bound(self, feed: Mapping[str, Any], wanted: Wanted) -> Results:
            results = super()._bound(feed, wanted)
            self._usage.note(feed)
            return results

    return Watched
