"""Runs one plan as a session does, and compares it with what was recorded, all in the worker."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trtsub.backends import BACKENDS
from trtsub.backends.cpu import Cpu
from trtsub.backends.failures import FailureKind, kind_of
from trtsub.backends.protocol import Outcome
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Checked
from trtsub.checks.compare.comparison import (
    Comparison,
    Inconclusive,
    Match,
    Mismatch,
    compare,
    errors_in_domain,
    plain_error,
)
from trtsub.checks.compare.tolerances import Tolerances, default_tolerances
from trtsub.checks.draft_sessions import for_all_kernels, open_draft
from trtsub.checks.reference.original import Case, Original
from trtsub.checks.reference.recording import read_cases
from trtsub.checks.simulation import simulated_session
from trtsub.errors import RequestError, listing
from trtsub.options.precision import NumberFormat, Precision
from trtsub.runtime.fallbacks import BY_DESIGN, Refused
from trtsub.runtime.session import Session
from trtsub.values import Array, Feed, Value, has_nan

# A lowered engine is held to its own simulation, however coarse, while that is more than noise.
_MOST_NOISE_WHEN_LOWERED = 0.5
# A fault may show several times as much on a real request as on a made-up one. So in float32, even
# this error counts, if it is so many times what rounding does to the original.
_SMALL_FAULT, _TIMES_THE_NOISE = Precision.FP32.tolerance / 10, 10
# An engine in 16 bits may be this many times as far off as one of its simulations.
_TIMES_THE_SIMULATION = 3
# Through many layers, steps explain any error. A larger one than this must come from rounding.
_MOST_BY_STEPS = 0.05
_Found = tuple[Case, dict[str, Comparison]]


@dataclass(frozen=True)
class Relation:
    """How an engine's ONNX relates to the original nodes."""

    # Whether it computes the same, up to float32 rounding.
    is_exact: bool
    # Its ONNX before it was tuned and lowered, if that has converters which claim to be exact.
    converted: bytes | None = None
    # The type that the model itself computes in, and so its converters too.
    own_precision: Precision = Precision.FP32


def check_engine(
    draft: Draft, cpu: Cpu, settings: RunSettings | None, file: Path, relation: Relation
) -> Checked | Outcome:
    """Without `settings`, no plan can run, and only the engine's ONNX is checked."""
    cases = read_cases(file)
    # A wrong converter would be in a lowered engine's simulation too, and pass for rounding.
    if not relation.is_exact and (failure := _wrong_converter(draft, cpu, cases, relation)):
        return failure
    if settings:
        found = _on_every_plan(draft, cpu, settings, cases, relation)
    else:
        found = list(_simulated(draft, cpu, cases)) if relation.is_exact else []
        if failure := _first_failure(iter(found)):
            return replace(failure, kind=FailureKind.WRONG_ONNX)
    if isinstance(found, Outcome):
        return found
    # A converter that makes a NaN of its own sends every request to the fallback.
    may_hide = relation.is_exact and len(found) < sum(not has_nan(e.inputs) for e in cases) / 2
    if may_hide and (failure := _wrong_converter(draft, cpu, cases, relation)):
        return failure
    return _summary(found) if settings else Checked(by=None)


def _on_every_plan(
    draft: Draft, cpu: Cpu, settings: RunSettings, cases: list[Case], relation: Relation
) -> list[_Found] | Outcome:
    (segment,) = draft.manifest.program.segments
    model = draft.read(str(segment.original))
    lowered = None if relation.is_exact else draft.read(str(segment.whole or segment.source))
    original = Original(model, draft.path, cpu, lowered)
    cases = [replace(case, original=original, answers={}) for case in cases]
    found: list[_Found] = []
    for each, chosen in _passes(draft, settings, cases):
        served = _on_the_plan(draft, cpu, each, chosen, _tolerances(draft, relation))
        if isinstance(served, Outcome):
            return served
        found += served
    if segment.engine and segment.engine.cache:
        with open_draft(draft, cpu, settings) as session:
            steps = _in_a_sequence(session, segment.engine.cache.caches, cases)
            if failure := _first_failure(itertools.chain(steps, _with_less_work(session, cases))):
                return failure
    return found


def _tolerances(draft: Draft, relation: Relation) -> Tolerances:
    precision = draft.manifest.build.precision
    if relation.is_exact and precision is not Precision.TF32:
        return Tolerances(Precision.FP32.tolerance)
    usual = draft.manifest.default_tolerance
    return _for_faults(
        usual, precision.floats, None if relation.is_exact else _MOST_NOISE_WHEN_LOWERED
    )


def _for_faults(usual: float, floats: NumberFormat, most_noise: float | None) -> Tolerances:
    """The usual error of 8 bits would hide a fault, so only that of the floats is allowed."""
    tolerance = min(usual, max(floats.tolerance, Precision.FP16.tolerance))
    return Tolerances(tolerance, usual=usual, most_noise=most_noise)


def _with_quantizers_steps(got: Feed, case: Case, tolerances: Tolerances) -> Tolerances:
    """A backend may round a quantized value the other way. An output may be as far off as that
    takes it, which is nowhere if no quantizer reaches it.
    """

    def error(name: str, answer: Feed, expected: Feed) -> float:
        return plain_error(answer[name], expected[name], tolerances.measure_of(name))

    if not case.original or tolerances.usual < Precision.INT8.tolerance:
        return tolerances
    beyond = [name for name in got if error(name, got, case.expected) > tolerances.rest]
    for plain, stepped in case.original.by_one_step(case.inputs) if beyond else ():
        steps = {n: min(error(n, stepped, plain), _MOST_BY_STEPS) for n in beyond if n in plain}
        return replace(tolerances, named={n: e for n, e in steps.items() if e > tolerances.rest})
    return tolerances


def compare_closely(got: Feed, case: Case, tolerances: Tolerances) -> dict[str, Comparison]:
    found = compare(got, case, _with_quantizers_steps(got, case, tolerances))
    for name, each in found.items() if tolerances.usual == Precision.FP32.tolerance else ():
        if isinstance(each, Match) and not each.note and each.error > _SMALL_FAULT:
            measure, expected = tolerances.measure_of(name), case.expected[name]
            noise = [plain_error(other[name], expected, measure) for other in case.variants]
            if noise and each.error > _TIMES_THE_NOISE * max(noise):
                note = f"is {each.error:.2%} off ONNX Runtime's, far more than rounding explains"
                found[name] = Mismatch(each.error, note)
    return found


def _within_its_rounding(got: Feed, case: Case, tolerances: Tolerances) -> dict[str, Comparison]:
    """The outputs of an engine in 16 bits that are no further off than its simulations suggest.

    Where a model amplifies rounding, each way of rounding hits other values, so no simulation can
    tell which. But it can tell how far off the worst row and the whole output get.
    """
    if not (case.original and default_tolerances(tolerances.usual).mantissa_bits):
        return {}

    def errors(name: str, answer: Feed) -> Array:
        measure = tolerances.measure_of(name)
        return np.array(errors_in_domain(answer[name], case.expected[name], case, measure))

    own, found = {name: errors(name, got) for name in got}, dict[str, Comparison]()
    left = [name for name, (worst, _) in own.items() if tolerances.of(name) < worst < math.inf]
    for simulated in case.original.simulations(case.inputs) if left else ():
        for name in left:
            limits = _TIMES_THE_SIMULATION * np.nan_to_num(errors(name, simulated), posinf=0)
            if (own[name] <= limits).all() and own[name][1] < _MOST_NOISE_WHEN_LOWERED:
                found[name] = Match(float(own[name][0]), "is as far off as its own simulation")
        if not (left := [name for name in left if name not in found]):
            break
    return found


def _passes(
    draft: Draft, settings: RunSettings, cases: list[Case]
) -> Iterator[tuple[RunSettings, list[Case]]]:
    """Each way in which a service may load the plan, with the cases to run in that way."""
    smallest = min(cases, key=lambda case: sum(np.size(each) for each in case.inputs.values()))
    for each in for_all_kernels(draft.manifest, settings):
        yield each, cases
    for changes in BACKENDS[draft.manifest.build.backend].other_ways_to_load:
        other = replace(settings, **changes)
        # A CUDA graph is captured when a request repeats, and replayed the time after.
        yield other, [smallest] * (3 if other.cuda_graphs else 2)


def _on_the_plan(
    draft: Draft, cpu: Cpu, settings: RunSettings, cases: Sequence[Case], tolerances: Tolerances
) -> list[_Found] | Outcome:
    found = []
    with open_draft(draft, cpu, settings) as session, contextlib.ExitStack() as at_the_end:
        threads = ThreadPoolExecutor(settings.concurrency)
        at_the_end.callback(threads.shutdown, cancel_futures=True)
        # A way of loading that serves several requests at once is given several at once.
        answers = [threads.submit(session.run, None, case.inputs) for case in cases]
        for case, answer in zip(cases, answers, strict=True):
            try:
                results = answer.result()
            except Refused as refusal:
                if refusal.cause in BY_DESIGN:
                    continue
                # An error from a GPU may be the card's. On the CPU, it would happen again.
                is_on_gpu = BACKENDS[draft.manifest.build.backend].uses_gpu
                kind = kind_of(
                    refusal.detail, FailureKind.FAULT if is_on_gpu else FailureKind.WRONG
                )
                return Outcome(f"it fails on {_described(case)}: {refusal.detail}", kind)
            got = dict(zip(case.expected, results, strict=True))
            rounded = _within_its_rounding(got, case, tolerances)
            rest = {name: value for name, value in got.items() if name not in rounded}
            found.append((case, rounded | compare_closely(rest, case, tolerances)))
            if failure := _first_failure(iter(found[-1:])):
                return failure
    return found


def _in_a_sequence(
    session: Session, caches: Mapping[str, str], cases: Sequence[Case]
) -> Iterator[_Found]:
    """With the cache left in the engine, steps must give what they give when it is passed on."""
    present, past = next(iter(caches.items()))
    pairs = itertools.pairwise(cases)
    follow = [b for a, b in pairs if np.array_equal(a.expected[present], b.inputs[past])]
    own = {name: follow[0].inputs[name] for name in caches.values()} if follow else {}
    with session.sequence(caches) as steps, contextlib.suppress(Refused):
        for case in follow:
            if case.inputs[past].shape != own[past].shape:
                return
            rest = {name: value for name, value in case.inputs.items() if name not in own}
            expected = dict(zip(case.expected, session.run(None, rest | own), strict=True))
            results = steps.run(None, rest | own if case is follow[0] else rest)
            got, own = (
                dict(zip(expected, results, strict=True)),
                {caches[n]: expected[n] for n in caches},
            )
            alone = Case(case.inputs, expected, case.is_made_up)
            yield alone, compare(got, alone, Tolerances(Precision.FP16.tolerance))


def _with_less_work(session: Session, cases: Sequence[Case]) -> Iterator[_Found]:
    """The last logits alone, and sequences that step together, must give what plain steps do."""
    manifest, allowed = session.core.manifest, Tolerances(Precision.FP16.tolerance)
    decoder = manifest.decoder
    assert decoder
    names = [name for name in manifest.program.outputs if name not in decoder.carried]
    prompts = [each for each in cases if each.inputs[decoder.tokens].shape[1] > 3]
    if not (names and prompts):
        return

    def compared(got: Sequence[Value], wanted: Sequence[Value]) -> _Found:
        case = Case(prompts[0].inputs, dict(zip(names, wanted, strict=True)), prompts[0].is_made_up)
        return case, compare(dict(zip(names, got, strict=True)), case, allowed)

    with contextlib.ExitStack() as stack, contextlib.suppress(Refused, RequestError):
        if decoder.logits in names:
            whole = session.run(names, prompts[0].inputs)
            last = [
                e[:, -2:] if n == decoder.logits and e.ndim == 3 else e
                for n, e in zip(names, whole, strict=True)
            ]
            steps = stack.enter_context(session.sequence())
            yield compared(steps.run(names, prompts[0].inputs, logits_to_keep=2), last)
        if manifest.why_sequences_run_apart:
            return
        tokens = prompts[0].inputs[decoder.tokens][:1]
        sequences = [stack.enter_context(session.sequence()) for _ in range(2)]
        for each, count in zip(sequences, (3, tokens.shape[1] - 1), strict=True):
            each.run(names, {decoder.tokens: tokens[:, :count]})
        forks = [stack.enter_context(each.fork()) for each in sequences]
        feeds = [{decoder.tokens: tokens[:, n : n + 1]} for n in (3, 0)]
        for _ in range(2):
            together = session.run_batch(sequences, names, feeds)
            for got, fork, feed in zip(together, forks, feeds, strict=True):
                yield compared(got, fork.run(names, feed))


def _simulated(draft: Draft, cpu: Cpu, cases: list[Case]) -> Iterator[_Found]:
    """Runs the ONNX that the builder was given, with the runtime's own tests of each request."""
    (segment,) = draft.manifest.program.segments
    original = Original(draft.read(str(segment.original)), draft.path, cpu)
    with simulated_session(draft, cpu) as session:
        for case in (replace(each, original=original) for each in cases):
            try:
                got = dict(zip(case.expected, session.run(None, case.inputs), strict=True))
            except (Refused, RequestError):
                # The request is not for the engine, or has met an op that only the backend has.
                continue
            yield case, compare(got, case, Tolerances(Precision.FP32.tolerance))


def _wrong_converter(
    draft: Draft, cpu: Cpu, cases: list[Case], relation: Relation
) -> Outcome | None:
    if not relation.converted:
        return None
    model = draft.read(str(draft.manifest.program.segments[0].original))
    original, converted = (Original(e, draft.path, cpu) for e in (model, relation.converted))
    failure = _first_failure(_on_the_cpu(converted, original, cases, relation))
    return failure and replace(failure, kind=FailureKind.WRONG_ONNX)


def _on_the_cpu(
    converted: Original, original: Original, cases: list[Case], relation: Relation
) -> Iterator[_Found]:
    tolerances = _for_faults(relation.own_precision.tolerance, NumberFormat.FP32, None)
    # Where a converter's nodes would lose a NaN, the engine sends the request to the fallback.
    for case in (replace(each, original=original) for each in cases if not has_nan(each.inputs)):
        try:
            got = converted.run(case.inputs, optimize=False)
        except RequestError:
            # A converter may write an op that only the backend has.
            continue
        yield case, compare(got, case, _with_quantizers_steps(got, case, tolerances))


def _first_failure(found: Iterator[_Found]) -> Outcome | None:
    for case, outputs in found:
        for name, each in outputs.items():
            if isinstance(each, Mismatch):
                return Outcome(f"'{name}' {each.note}, on {_described(case)}", FailureKind.WRONG)
    return None


def _summary(found: list[_Found]) -> Checked:
    if not found:
        return Checked(
            by=None,
            note="Each request that reached it was outside its range, or had unsafe values.",
        )
    pairs = [(case, name, each) for case, outputs in found for name, each in outputs.items()]
    matches = [(id(case), name) for case, name, each in pairs if isinstance(each, Match)]
    matched = {name for _, name in matches}
    notes = {n: e.note for _, n, e in pairs if isinstance(e, Inconclusive) and n not in matched}
    note = "".join(f"'{name}' is not compared: it {why}." for name, why in list(notes.items())[:1])
    requests = len({number for number, _ in matches})
    return Checked(by="engine" if requests else None, requests=requests, note=note)


def _described(case: Case) -> str:
    shapes = (f"{name}{list(np.shape(value))}" for name, value in case.inputs.items())
    kind = "a made-up request" if case.is_made_up else "a sample"
    return f"{kind} with {listing(shapes, 3)}" if case.inputs else kind
