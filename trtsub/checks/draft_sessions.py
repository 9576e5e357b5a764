"""Opens a draft's plans during a compile. Only the worker does, since a plan can spoil CUDA."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from trtsub.backends import BACKENDS
from trtsub.backends.protocol import RunSettings
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Manifest
from trtsub.cpu import Cpu
from trtsub.errors import EngineError
from trtsub.runtime.session import Session


def open_draft(draft: Draft, cpu: Cpu, settings: RunSettings) -> Session:
    """An engine that cannot serve raises, and never falls back."""
    runtime = partial(BACKENDS[draft.manifest.build.backend].runtime, settings)
    try:
        return Session(draft, cpu, runtime, "error", 1)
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


def save_answers(draft: Draft, cpu: Cpu, settings: RunSettings, files: Mapping[Path, Path]) -> None:
    """Answers the pickled request in each key of `files`, into the file that it maps to."""
    names = draft.manifest.program.outputs
    with open_draft(draft, cpu, settings) as session:
        for request, answer in files.items():
            results = session.run(None, pickle.loads(request.read_bytes()))
            answer.write_bytes(pickle.dumps(dict(zip(names, results, strict=True))))
