"""Loads a bundle's plans onto the device, or says why its engines will not run."""

import warnings
from collections.abc import Sequence

from trtsub.backends import BACKENDS
from trtsub.backends.failures import is_short_of_memory
from trtsub.backends.protocol import Backend
from trtsub.backends.runtime_protocol import NoDevice, RunSettings, Runtime
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Manifest
from trtsub.bundle.reading import Bundle
from trtsub.errors import BundleError, EngineError, FallbackWarning
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import LOAD_FAILED, Fallbacks
from trtsub.runtime.program.instructions import EngineInstruction


def backend_of(bundle: Bundle | Draft) -> Backend:
    if (name := bundle.manifest.build.backend) not in BACKENDS:
        raise BundleError(f"The bundle '{bundle.path}' needs the unknown backend '{name}'.")
    return BACKENDS[name]


def needs_gpu(manifest: Manifest) -> bool:
    backend = BACKENDS.get(manifest.build.backend)
    return bool(backend and backend.uses_gpu) and any(e.engine for e in manifest.program.walk())


def open_runtime(bundle: Bundle | Draft, settings: RunSettings, policy: str) -> Runtime | None:
    backend = backend_of(bundle)
    try:
        return backend.runtime(settings)
    except NoDevice as absent:
        problem = f"The {backend.name} engines of '{bundle.path}' cannot run here: {absent}"
        if policy == "error":
            raise EngineError(f"{problem}, and fallback is 'error'.") from None
        if policy == "warn":
            message = f"{problem}. Their segments will run on the CPU, with ONNX Runtime."
            warnings.warn(message, FallbackWarning, stacklevel=6)
        return None


def load_plans(
    bundle: Bundle | Draft, runtime: Runtime, instructions: Sequence[EngineInstruction]
) -> dict[str, str]:
    """Gives each instruction its engine. Returns the errors of plans that do not load."""
    failures = {}
    # The heaviest go first, since threads or memory may not be enough for all.
    for instruction in sorted(
        instructions, key=lambda instruction: -sum(node.flops for node in instruction.segment.nodes)
    ):
        try:
            instruction.engine = runtime.load(bundle.read(str(instruction.segment.plan)))
            bundle.forget(str(instruction.segment.plan))
        except EngineError as error:
            failures[instruction.segment.name] = str(error)
    return failures


def create_runners(executor: Executor, instructions: Sequence[EngineInstruction]) -> dict[str, str]:
    """Creating a context can take seconds, so it is done before the first request."""
    failures = {}
    with executor.lane:
        for instruction in instructions:
            try:
                if instruction.engine is not None:
                    instruction.runner(executor)
            except EngineError as error:
                failures[instruction.segment.name] = str(error)
    return failures


def settle_failures(
    bundle: Bundle | Draft,
    runtime: Runtime,
    instructions: Sequence[EngineInstruction],
    failures: dict[str, str],
    fallbacks: Fallbacks,
) -> None:
    if len(failures) == len(instructions):
        build, first = bundle.manifest.build, next(iter(failures.values()))
        advice = (
            "Its memory is full: free some, or compile for smaller ranges or a lower precision."
            if is_short_of_memory(first)
            else f"They were built with {build.backend} {build.version} for "
            f"{', '.join(build.target)}. Run `trtsub rebuild` on the bundle to make plans for this "
            "machine."
        )
        raise EngineError(
            f"No plan of '{bundle.path}' loads on {runtime.description}. {advice} {first}"
        ) from EngineError(first)
    for instruction in instructions:
        if instruction.segment.name in failures:
            instruction.engine, instruction.absence = None, LOAD_FAILED
            instruction.load_error = failures[instruction.segment.name]
            fallbacks.allow(instruction.segment.name, LOAD_FAILED, instruction.load_error)
