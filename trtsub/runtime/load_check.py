"""Has each engine answer its bundle's requests, before it serves on a new kind of card."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trtsub.backends.failures import is_short_of_memory
from trtsub.backends.runtime_protocol import Runtime
from trtsub.bundle.check_requests import unpack
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import SegmentEntry
from trtsub.bundle.reading import Bundle
from trtsub.errors import EngineError, FallbackWarning, listing, printable
from trtsub.runtime.engines import create_runners
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import FAILED_CHECK, OVERFLOW, Fallbacks, Refused
from trtsub.runtime.program.instructions import EngineInstruction
from trtsub.store import Store


@dataclass(frozen=True)
class LoadCheck:
    # Where the passes are kept, if anywhere.
    cache: Store | None

    def run(
        self,
        bundle: Bundle | Draft,
        runtime: Runtime,
        instructions: Sequence[EngineInstruction],
        fallbacks: Fallbacks,
    ) -> dict[str, str]:
        """Takes the engine from each segment that fails. Returns the errors of those that get no
        context, which have not loaded.
        """
        card, digests = runtime.description, bundle.manifest.files
        keys = {
            instruction: Store.key("passed", card, *map(digests.get, instruction.segment.files))
            for instruction in instructions
            if instruction.engine is not None and _needs_a_check(instruction.segment, card)
        }
        new = [each for each, key in keys.items() if not self._has_passed(key)]
        faults, failures = dict[EngineInstruction, str](), dict[str, str]()
        if new:
            # It has a lane of its own, so that no memory and no graph of its requests stays.
            with contextlib.closing(Executor(runtime.lane())) as executor:
                failures = create_runners(executor, new)
                for each in (each for each in new if each.segment.name not in failures):
                    faults[each] = self._verdict(bundle, each, executor, keys[each])
        _set_aside({s: why for s, why in faults.items() if why}, bundle, card, fallbacks.policy)
        return failures

    def _has_passed(self, key: str) -> bool:
        """Only a pass is kept. A failure is tried again, since a new driver may have mended it."""
        return self.cache is not None and self.cache.read(key) is not None

    def _verdict(
        self, bundle: Bundle | Draft, instruction: EngineInstruction, executor: Executor, key: str
    ) -> str:
        """What is wrong, as in "output 'y' is 9% off". It is empty for an engine that may serve."""
        try:
            with executor.lane:
                data = bundle.read(str(instruction.segment.check_requests))
                fault, has_compared = _first_difference(data, instruction, executor)
        except EngineError as error:
            with contextlib.suppress(EngineError), executor.lane:
                executor.wait()
            why = error.detail if isinstance(error, Refused) else str(error)
            return f"run of a made-up request fails: {why.rstrip('.')}"
        if self.cache and has_compared and not fault:
            self.cache.write(key, b"")
        return fault


def _needs_a_check(segment: SegmentEntry, card: str) -> bool:
    return bool(segment.check_requests) and not (segment.checked and segment.checked.card == card)


def _set_aside(
    faults: Mapping[EngineInstruction, str], bundle: Bundle | Draft, card: str, policy: str
) -> None:
    for instruction, fault in faults.items():
        detail = f"on {card}, its {fault}. {_remedy(fault)}"
        if policy == "error":
            raise Refused(instruction.segment.name, FAILED_CHECK, printable(detail))
        instruction.engine, instruction.absence, instruction.load_error = None, FAILED_CHECK, detail
    if faults and policy == "warn":
        names, first = (
            [instruction.segment.name for instruction in faults],
            next(iter(faults.values())),
        )
        message = (
            f"{listing(names, 4)} of '{bundle.path}' failed the check on {card}, and will run on "
            f"the CPU. In {names[0]}, the {first}. {_remedy(first)}."
        )
        warnings.warn(printable(message), FallbackWarning, stacklevel=7)


def _remedy(fault: str) -> str:
    if is_short_of_memory(fault):
        return "Free some of the card's memory, and load the bundle again"
    return (
        "Compile the bundle's model.onnx on this card, which finds the nodes that it gets wrong, "
        "and keeps the others in engines"
    )


def _first_difference(
    data: bytes, instruction: EngineInstruction, executor: Executor
) -> tuple[str, bool]:
    """What differs, if anything, and whether the engine answered a request at all."""
    causes = set[str]()
    for request in unpack(data, instruction.segment):
        got, cause = instruction.run_alone(request.inputs, executor)
        causes.add(cause)
        for name, expected in request.outputs.items() if got else ():
            if difference := expected.difference(got[name]):
                return f"output '{name}' {difference}, for a made-up request", True
    if OVERFLOW in causes and "" not in causes:
        return "result is NaN or infinite for each made-up request", False
    return "", "" in causes
