"""What the sessions of a program were asked, for `trtsub exec` to tell at its end."""

import itertools
import shlex
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.runtime.dispatch import Results, Wanted
from trtsub.serving.bundle_cache import digest_of
from trtsub.serving.session import InferenceSession
from trtsub.serving.supply import Supply

_MOST_SHAPES = 4096


class Usage:
    """That of one model, in however many sessions."""

    def __init__(self, model: Path | None, inputs: Sequence[Any]) -> None:
        self.model = model
        self.supplies: list[Supply] = []
        declared = {each.name: each.shape for each in inputs if each.type.startswith("tensor(")}
        # ONNX Runtime gives an unknown rank as a scalar's.
        self.dynamic = {n: s for n, s in declared.items() if {*map(type, s)} != {int}}
        self.shapes: dict[tuple[tuple[int, ...], ...], None] = {}

    def note(self, feed: Mapping[str, Any]) -> None:
        if len(self.shapes) < _MOST_SHAPES:
            self.shapes[tuple([_shape(feed[name]) for name in self.dynamic])] = None

    def summary(self, flags: Sequence[str], has_ranges: bool) -> Iterator[str]:
        served, total = 0.0, sum(supply.unserved for supply in self.supplies)
        for each in (serving for supply in self.supplies for serving in supply.history):
            engines = [s for s in each.session.stats().values() if s["kind"] == "engine"]
            runs = sum(s["engine_runs"] for s in engines)
            served += each.requests * runs / max(1, runs + sum(s["cpu_runs"] for s in engines))
            total += each.requests
        share = served / max(1, total)
        model = self.model or Path("model.onnx")
        label = self.supplies[0].name if self.model else "A model given as bytes"
        yield f"{label}: engines served {served:.0f} of {total} requests ({share:.0%})."
        if total and not model.is_dir():
            output = model.with_suffix(".trtsub").name
            words = ["trtsub", "compile", str(model), "-o", output, *flags]
            yield f"  {shlex.join([*words, *(() if has_ranges else self._range_flags())])}"

    def _range_flags(self) -> Iterator[str]:
        # Of an input whose rank varies, only the first rank.
        every = list(self.shapes)
        seen = [each for each in every if [*map(len, each)] == [*map(len, every[0])]]
        if not (seen and any(seen[0])):
            return
        table = np.array([[n for shape in each for n in shape] for each in seen], int)
        points = _ends(table)
        edges = np.cumsum([len(shape) for shape in seen[0]])[:-1]
        shapes = [dict(zip(self.dynamic, np.split(each, edges), strict=True)) for each in points]
        named: dict[Any, set[str]] = {}
        for name, declared in self.dynamic.items():
            for axis, label in enumerate(declared or [None] * len(shapes[0][name])):
                if type(label) is not int:
                    span = ":".join(str(each[name][axis]) for each in shapes)
                    named.setdefault(label, set()).add(span)
        if None not in named and all(len(spans) == 1 for spans in named.values()):
            for label, (span,) in named.items():
                yield from ("--dim", f"{label}={span}")
            return
        for flag, point in zip(("min", "opt", "max"), shapes, strict=True):
            entries = (f"{name}:{'x'.join(map(str, s))}" for name, s in point.items() if len(s))
            yield from (f"--{flag}-shapes", ",".join(entries))


def _shape(value: Any) -> tuple[int, ...]:
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    # An OrtValue's is a method.
    return tuple(shape() if callable(shape) else shape)


def _ends(table: Any) -> Any:
    """The min, opt and max of each column. One that is the sum of two others stays so."""
    middle = table[np.argsort(table.sum(axis=1))[len(table) // 2]]
    points = np.array([table.min(axis=0), middle, table.max(axis=0)])
    varying = [n for n in np.unique(table, axis=1, return_index=True)[1] if np.ptp(table[:, n])]
    for one, other in itertools.combinations(varying, 2):
        sums = (table == table[:, [one]] + table[:, [other]]).all(axis=0)
        points[:, sums] = points[:, [one]] + points[:, [other]]
    return points


def watched_sessions(usages: dict[Any, Usage]) -> type[InferenceSession]:
    # The command is for this folder, wherever the program goes.
    start = Path.cwd()

    class Watched(InferenceSession):
        def __init__(self, path_or_bytes: Any, *arguments: Any, **options: Any) -> None:
            super().__init__(path_or_bytes, *arguments, **options)
            path = None if isinstance(path_or_bytes, bytes) else Path(path_or_bytes).absolute()
            if path and path.is_relative_to(start):
                path = path.relative_to(start)
            usage = Usage(path, InferenceSession.get_inputs(self))
            self._usage = usages.setdefault(path or digest_of(path_or_bytes), usage)
            self._usage.supplies.append(self._supply)
            # The usage outlives the session, and must not keep its engines.
            weakref.finalize(self, self._supply.close).atexit = False

        def _request(self, output_names: Any, input_feed: Any, run_options: Any) -> list[Any]:
            outputs = super()._request(output_names, input_feed, run_options)
            self._usage.note(input_feed)
            return outputs

        def _bound(self, feed: Mapping[str, Any], wanted: Wanted) -> Results:
            results = super()._bound(feed, wanted)
            self._usage.note(feed)
            return results

    return Watched
