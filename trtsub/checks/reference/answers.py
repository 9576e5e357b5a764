"""What a bundle should give, as a whole and in each segment: the answers of the original nodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from trtsub.backends.cpu import Cpu
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import REFERENCE_FILE, SegmentEntry
from trtsub.bundle.reading import Bundle
from trtsub.checks.reference.original import Case, Original
from trtsub.errors import RequestError
from trtsub.runtime.executor import Executor
from trtsub.runtime.program.instructions import EngineInstruction
from trtsub.runtime.program.profiles import Miss
from trtsub.runtime.program.schedule import Instruction
from trtsub.runtime.session import Session
from trtsub.values import Feed, Value

# For each engine and each request that came to it: what kept that from the engine, if anything.
Misses = dict[str, list[Miss | None]]


@dataclass
class Trace:
    """One request. A segment has a case for each time that it ran, which in a loop is often."""

    whole: Case
    segments: dict[str, list[Case]] = field(default_factory=dict)

    def cases(self) -> Iterator[tuple[str | None, Case]]:
        """Each with its segment's name. That of the whole model has None."""
        yield None, self.whole
        yield from ((name, case) for name, cases in self.segments.items() for case in cases)


class SegmentFailed(RequestError):
    def __init__(self, segment: SegmentEntry, message: str) -> None:
        super().__init__(message)
        self.segment = segment


class Reference:
    def __init__(self, bundle: Bundle | Draft, cpu: Cpu) -> None:
        self._bundle, self._cpu = bundle, replace(cpu, spin=False)
        self._segments = {each.name: each for each in bundle.manifest.program.walk()}
        self._originals: dict[str | None, Original] = {}

    def cases(
        self, feed: Mapping[str, Value], is_made_up: bool = False, misses: Misses | None = None
    ) -> dict[str, list[Case]]:
        """Each segment's, from one run of the original segments, one after the other."""
        recorder = _Recorder(is_made_up, misses)
        self._session.core.run_watched(feed, recorder)
        for name, cases in recorder.cases.items():
            for case in cases:
                case.original = self.original(name)
        return dict(recorder.cases)

    def trace(self, feed: Mapping[str, Value], is_made_up: bool = False) -> Trace:
        """With the answer of the uncut model. A lone segment that is all of it needs no other."""
        original = self.original(None)
        whole = Case(dict(feed), original.run(feed), is_made_up, original)
        return Trace(whole, self.cases(feed, is_made_up) if len(self._segments) > 1 else {})

    def revived(self, trace: Trace) -> Trace:
        """Gives an unpickled trace its originals back, since those cannot be pickled."""
        for name, case in trace.cases():
            case.original = self.original(name)
        return trace

    def original(self, segment: str | None) -> Original:
        if segment not in self._originals:
            entry = self._segments[segment] if segment else None
            model = self._bundle.read(
                str(entry.original or entry.source) if entry else REFERENCE_FILE
            )
            self._originals[segment] = Original(model, self._bundle.path, self._cpu)
        return self._originals[segment]

    @cached_property
    def _session(self) -> Session:
        return Session(self._bundle, self._cpu, lambda: None, "silent", 1)


class _Recorder:
    """A Watcher, which keeps the inputs and outputs of each instruction."""

    def __init__(self, is_made_up: bool, misses: Misses | None) -> None:
        self._is_made_up, self._misses = is_made_up, misses
        self.cases: dict[str, list[Case]] = defaultdict(list)

    def run(self, instruction: Instruction, values: list[Value], executor: Executor) -> None:
        def read(names: Iterable[str]) -> Feed:
            return {name: values[instruction.slots[name]] for name in names}

        segment = instruction.segment
        overrides = {n: v for n, v in executor.overrides.items() if n in segment.defaults}
        inputs = read(segment.inputs) | overrides
        if self._misses is not None and isinstance(instruction, EngineInstruction):
            self._misses.setdefault(segment.name, []).append(instruction.miss(values, executor))
        try:
            instruction.run(values, executor)
        except SegmentFailed:
            raise
        except RequestError as error:
            raise SegmentFailed(segment, str(error)) from error
        self.cases[segment.name].append(Case(inputs, read(segment.outputs), self._is_made_up))
