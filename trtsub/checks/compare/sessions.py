"""Has a session answer a traced request, and compares that, for `verify` and the accuracy guard."""

import copy
import pickle
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trtsub.backends.cpu import Cpu
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.bundle.draft import Draft
from trtsub.checks.compare.comparison import (
    Comparison,
    Inconclusive,
    Match,
    Mismatch,
    compare,
    compare_outputs,
)
from trtsub.checks.compare.tolerances import Tolerances
from trtsub.checks.draft_sessions import open_draft
from trtsub.checks.reference.answers import Trace
from trtsub.errors import EngineError
from trtsub.runtime.executor import Executor
from trtsub.runtime.program.schedule import Instruction
from trtsub.runtime.session import Session
from trtsub.values import Feed, Value

_RAN = "engine", "cpu"


@dataclass(frozen=True)
class Answers:
    whole: Feed
    # For each run of a segment: what served it, and its outputs on the reference's inputs.
    segments: dict[str, list[tuple[str, Feed]]]


@dataclass(frozen=True)
class Comparisons:
    outputs: dict[str, Comparison]
    # For each run of a segment: what served it, and each output. A fallback has none.
    segments: dict[str, list[tuple[str, dict[str, Comparison]]]]


def answer(session: Session, trace: Trace) -> Answers:
    names, feed = [port.name for port in session.get_outputs()], trace.whole.inputs
    watcher = _Watcher(trace)
    results = session.core.run(feed, session.core.all_outputs)[0] if trace.segments else None
    watched = session.core.run_watched(feed, watcher)
    return Answers(dict(zip(names, results or watched, strict=True)), dict(watcher.runs))


def save_answers(draft: Draft, cpu: Cpu, settings: RunSettings, files: Mapping[Path, Path]) -> None:
    """In the worker: answers the pickled trace in each key, into the file that it maps to."""
    with open_draft(draft, cpu, settings, fallback="silent") as session:
        for trace, answers in files.items():
            answers.write_bytes(pickle.dumps(answer(session, pickle.loads(trace.read_bytes()))))
            if failure := session.core.fallbacks.latest_failure:
                raise EngineError(failure)


def compare_answers(answers: Answers, trace: Trace, tolerances: Tolerances) -> Comparisons:
    by_tensor = tolerances.without_metric()
    outputs = compare_outputs(answers.whole, trace.whole, tolerances)
    all_match = not any(isinstance(each, Mismatch) for each in outputs.values())

    def of_run(segment: str, iteration: int, got: Feed) -> dict[str, Comparison]:
        if trace.segments:
            found = compare(got, trace.segments[segment][iteration], by_tensor)
        elif tolerances.unjudged:
            found = {name: outputs[name] for name in got}
        else:
            # The only segment is the whole model.
            rest = {name: value for name, value in got.items() if tolerances.is_by_metric(name)}
            found = {name: outputs[name] for name in got} | compare(rest, trace.whole, by_tensor)
        for name, each in found.items():
            is_metrics = name in outputs and tolerances.is_by_metric(name)
            if isinstance(each, Mismatch) and all_match and is_metrics:
                found[name] = Inconclusive(each.error, "is judged by the metric")
        return found

    segments = {
        segment: [
            (served, of_run(segment, iteration, got) if served in _RAN else {})
            for iteration, (served, got) in enumerate(runs)
        ]
        for segment, runs in answers.segments.items()
    }
    last = {n: e for runs in segments.values() for _, found in runs for n, e in found.items()}
    segments_match = all(
        served in _RAN and all(isinstance(each, Match) for each in found.values())
        for runs in segments.values()
        for served, found in runs
    )
    for name, each in outputs.items():
        is_amplified = isinstance(each, Inconclusive) and trace.whole.is_amplified(name)
        if is_amplified and isinstance(last.get(name), Match):
            note = "going on from the reference's values where the model amplifies rounding"
            outputs[name] = Match(last[name].error, note)
        is_off = not isinstance(each, Match) and not tolerances.is_by_metric(name)
        if is_off and segments_match and name in last and trace.whole.follows_nms(name):
            outputs[name] = Match(last[name].error, "going on from the reference's picks of NMS")
    return Comparisons({name: outputs[name] for name in answers.whole}, segments)


class _Watcher:
    """Hands the reference's outputs on after each segment, so that no error spreads."""

    def __init__(self, trace: Trace) -> None:
        self._cases = trace.segments
        self.runs: dict[str, list[tuple[str, Feed]]] = defaultdict(list)

    def run(self, instruction: Instruction, values: list[Value], executor: Executor) -> None:
        name, slots = instruction.segment.name, instruction.slots
        instruction.run(values, executor)
        got = {
            n: copy.copy(executor.to_host(values[slots[n]])) for n in instruction.segment.outputs
        }
        if self._cases:
            for output, value in self._cases[name][len(self.runs[name])].expected.items():
                values[slots[output]] = value
        self.runs[name].append((executor.trail[-1][1], got))
