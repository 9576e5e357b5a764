"""Without a GPU: runs the ONNX that the builder was given, where the plan would run."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trtsub.backends.protocol import Runner, Wiring
from trtsub.bundle.reading import Bundle
from trtsub.cpu import Cpu, complaint
from trtsub.errors import EngineError
from trtsub.runtime.session import Session


class SourceRuntime:
    """A Runtime, and its own Lane."""

    description = "ONNX Runtime's CPU provider"

    def __init__(self, bundle: Bundle, cpu: Cpu) -> None:
        self._bundle = bundle
        # Its optimizer would turn Q/DQ into kernels that round differently.
        self._cpu = replace(cpu, optimize=False)
        manifest = bundle.manifest
        self._sources = {
            manifest.files[segment.plan]: str(segment.source)
            for segment in manifest.program.walk()
            if segment.plan
        }

    def load(self, plan: bytes) -> bytes:
        return self._bundle.read(self._sources[hashlib.sha256(plan).hexdigest()])

    def lane(self) -> "SourceRuntime":
        return self

    def runner(self, engine: bytes, wiring: Wiring) -> Runner:
        sessions: list[Any] = []

        def run(inputs: Sequence[Any]) -> list[Any]:
            try:
                if not sessions:
                    sessions.append(self._cpu.open(engine, self._bundle.weights))
                feed = dict(zip(wiring.inputs, inputs, strict=True))
                return list(sessions[0].run(list(wiring.outputs), feed))
            except Exception as error:
                raise EngineError(
                    f"ONNX Runtime fails on its source: {complaint(error)}"
                ) from error

        return run

    def to_host(self, value: Any) -> Any:
        return value

    def wait(self) -> None:
        """Each run has finished when it returns."""

    def close(self) -> None:
        """It holds nothing but Python objects."""

    def __enter__(self) -> None:
        """There is no device to select."""

    def __exit__(self, *error: object) -> None:
        """Nor one to leave."""


def simulated_session(bundle: Bundle, cpu: Cpu) -> Session:
    return Session(bundle, cpu, lambda: SourceRuntime(bundle, cpu), "error", 1)
