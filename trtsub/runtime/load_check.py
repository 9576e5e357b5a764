"""Has each engine answer its bundle's requests, before it serves on a new kind of card."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trtsub.backends.failures import is_short_of_memory
from trtsub.backends.protocol import Runtime
from trtsub.bundle.check_requests import unpack
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import SegmentEntry
from trtsub.bundle.reading import Bundle
from trtsub.errors import EngineError, FallbackWarning, listing, printable
from trtsub.runtime.engines import create_runners
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import FAILED_CHECK, Fallbacks, Refused
from trtsub.runtime.program.instructions import EngineStep
from trtsub.store import Store


@dataclass(frozen=True)
class LoadCheck:
    # Where the verdicts are kept, if anywhere.
    cache: Store | None

    def run(
        self,
        bundle: Bundle | Draft,
        runtime: Runtime,
        steps: Sequence[EngineStep],
        fallbacks: Fallbacks,
    ) -> dict[str, str]:
        """Takes the engine from each step that fails. Returns the errors of those that get no
        context, which have not loaded.
        """
        card, digests = runtime.description, bundle.manifest.files
        keys = {
            step: Store.key("verdict", card, *map(digests.get, step.segment.files))
            for step in steps
            if step.engine is not None and _needs_a_check(step.segment, card)
        }
        saved = {step: self.cache.read(key) if self.cache else None for step, key in keys.items()}
        faults = {step: each.decode() for step, each in saved.items() if each is not None}
        failures: dict[str, str] = {}
        if new := [step for step in keys if step not in faults]:
            # It has a lane of its own, so that no memory and no graph of its requests stays.
            with contextlib.closing(Executor(runtime.lane())) as executor:
                failures = create_runners(executor, new)
                for step in (each for each in new if each.segment.name not in failures):
                    faults[step] = self._verdict(bundle, step, executor, keys[step])
        _set_aside({s: why for s, why in faults.items() if why}, bundle, card, fallbacks.policy)
        return failures

    def _verdict(
        self, bundle: Bundle | Draft, step: EngineStep, executor: Executor, key: str
    ) -> str:
        """What is wrong, as in "output 'y' is 9% off". It is empty for an engine that may serve."""
        try:
            with executor.lane:
                data = bundle.read(str(step.segment.check_requests))
                fault = _first_difference(data, step, executor)
        except EngineError as error:
            with contextlib.suppress(EngineError), executor.lane:
                executor.wait()
            # The card may only have been full, so the next load tries again.
            why = error.detail if isinstance(error, Refused) else str(error)
            return f"run of a made-up request fails: {why.rstrip('.')}"
        if self.cache:
            self.cache.write(key, fault.encode())
        return fault


def _needs_a_check(segment: SegmentEntry, card: str) -> bool:
    return bool(segment.check_requests) and not (segment.checked and segment.checked.card == card)


def _set_aside(
    faults: Mapping[EngineStep, str], bundle: Bundle | Draft, card: str, policy: str
) -> None:
    for step, fault in faults.items():
        detail = f"on {card}, its {fault}. {_remedy(fault)}"
        if policy == "error":
            raise Refused(step.segment.name, FAILED_CHECK, printable(detail))
        step.engine, step.absence, step.load_error = None, FAILED_CHECK, detail
    if faults and policy == "warn":
        names, first = [step.segment.name for step in faults], next(iter(faults.values()))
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


def _first_difference(data: bytes, step: EngineStep, executor: Executor) -> str:
    for request in unpack(data, step.segment):
        got = step.run_alone(request.inputs, executor)
        for name, expected in request.outputs.items() if got else ():
            if difference := expected.difference(got[name]):
                return f"output '{name}' {difference}, for a made-up request"
    return ""
