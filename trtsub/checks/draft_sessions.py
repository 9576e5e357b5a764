"""Opens a draft's plans during a compile. Only the worker does, since a plan can spoil CUDA."""

from dataclasses import replace
from functools import partial

from trtsub.backends import BACKENDS
from trtsub.backends.cpu import Cpu
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Manifest
from trtsub.errors import EngineError
from trtsub.runtime.session import Session


def open_draft(draft: Draft, cpu: Cpu, settings: RunSettings, fallback: str = "error") -> Session:
    runtime = partial(BACKENDS[draft.manifest.build.backend].runtime, settings)
    try:
        return Session(draft, cpu, runtime, fallback, settings.concurrency)
    except EngineError as fault:
        raise EngineError(f"its plan does not load: {fault.__cause__ or fault}") from None


def for_all_kernels(manifest: Manifest, settings: RunSettings) -> list[RunSettings]:
    """One for each set of kernels that may serve. An engine of fixed shapes has only one."""
    engines = (each.engine for each in manifest.program.walk() if each.engine)
    ranges = (points for e in engines for points in (*e.shapes.values(), *e.values.values()))
    backend = BACKENDS.get(manifest.build.backend)
    if backend is None or all(low == high for low, _, high in ranges):
        return [settings]
    return [replace(settings, specialization=each) for each in backend.specializations]
