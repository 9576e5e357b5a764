"""Checks that a manifest describes a program that can run, from files inside its bundle."""

import re
from collections.abc import Iterator

import numpy as np

from trtsub.backends.protocol import within
from trtsub.bundle.manifest import REFERENCE_FILE, EngineEntry, Manifest, ProgramEntry, SegmentEntry
from trtsub.requests.feeds import CONTAINERS

_BODIES = {"If": {"then_branch", "else_branch"}, "Loop": {"body"}, "Scan": {"body"}}


def find_inconsistency(manifest: Manifest) -> str | None:
    """The first fault, worded to follow the manifest's name."""
    return next(_faults(manifest), None)


def _faults(manifest: Manifest) -> Iterator[str]:
    for name in manifest.files:
        if not re.fullmatch(r"\w[\w.]*", name):
            yield f"names the file '{name}', which is outside the bundle"
    if REFERENCE_FILE not in manifest.files:
        yield f"does not list {REFERENCE_FILE}"
    ports = (*manifest.inputs, *manifest.defaults)
    for dtype in {each.dtype for each in ports} | {t.dtype for t in manifest.tensors.values()}:
        if dtype and dtype not in CONTAINERS and dtype not in np.sctypeDict:
            yield f"has the unknown type '{dtype}'"
    program = manifest.program
    named = [port.name for port in manifest.inputs], [port.name for port in manifest.outputs]
    if named != (program.inputs, program.outputs):
        yield "gives the model and its program different inputs or outputs"
    names = [segment.name for segment in program.walk()]
    if len(set(names)) < len(names):
        yield "names two segments alike"
    yield from _program_faults(manifest, program, set())


def _program_faults(manifest: Manifest, program: ProgramEntry, outer: set[str]) -> Iterator[str]:
    known = outer | set(program.inputs)
    for segment in program.segments:
        for name in segment.inputs:
            if name not in known:
                yield f"has {segment.name} read '{name}', which nothing before it writes"
        yield from _segment_faults(manifest, segment)
        for body in segment.bodies.values():
            yield from _program_faults(manifest, body, known)
        known.update(segment.outputs)
    for name in program.outputs:
        if name not in known:
            yield f"has no segment that writes '{name}'"


def _profile_faults(name: str, engine: EngineEntry) -> Iterator[str]:
    for label, profile in engine.profiles.items():
        for own, span in (profile.shapes, engine.shapes), (profile.values, engine.values):
            if own.keys() != span.keys():
                yield f"gives {name} and its profile '{label}' different tensors"
            elif not all(within(point, span[key]) for key in own for point in own[key]):
                yield f"gives {name} the profile '{label}', which is outside its ranges"


def _segment_faults(manifest: Manifest, segment: SegmentEntry) -> Iterator[str]:
    engine, control = segment.engine, segment.control_flow
    files = [segment.source, *((segment.plan, segment.original) if engine else ())]
    for file in (*files, *segment.files):
        if file not in manifest.files:
            yield f"gives {segment.name} the file '{file}', which is not one of the bundle's"
    if not {*segment.inputs, *segment.outputs} <= manifest.tensors.keys():
        yield f"does not describe all the tensors of {segment.name}"
    if (segment.kind == "engine") != (engine is not None):
        yield f"gives {segment.name} the wrong kind"
    if engine:
        ranges = (*engine.shapes.values(), *engine.values.values())
        readable = {*(engine.cache or segment).inputs}
        if not {*engine.values, *engine.index_ranges} <= engine.shapes.keys() <= readable:
            yield f"gives {segment.name} a range for a tensor that it does not read"
        for name, axis in (dimension for group in engine.equal for dimension in group):
            if name not in engine.shapes or not 0 <= axis < len(engine.shapes[name][0]):
                yield f"ties a dimension that {segment.name} lacks"
        if any(len(set(map(len, points))) > 1 for points in ranges):
            yield f"gives {segment.name} a range whose min, opt and max differ in length"
        yield from _profile_faults(segment.name, engine)
        if engine.cache and not (
            manifest.decoder
            and segment.host
            and {*engine.cache.caches} <= {*segment.outputs}
            and {*engine.cache.caches.values()} <= manifest.decoder.axes.keys() & segment.inputs
        ):
            yield f"gives {segment.name} a cache that the model lacks"
    if segment.bodies.keys() != (_BODIES[control.op] if control else set()):
        yield f"gives {segment.name} the wrong bodies"
    if control and not (
        {*control.inputs} <= {"", *segment.inputs} and {*segment.outputs} <= {*control.outputs}
    ):
        yield f"gives {segment.name} and its {control.op} different tensors"
