"""`trtsub.rebuild`: new plans for this machine, from a bundle alone."""

import logging
from typing import Any

import onnx

from trtsub.backends import AUTOMATIC, BACKENDS
from trtsub.backends.protocol import Job, Kernels, OptimizationProfile
from trtsub.backends.worker import Worker
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import REFERENCE_FILE, Checked
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.bundle.writing import publish, staging
from trtsub.checks.engine_check import Form
from trtsub.checks.error import TOLERANCES
from trtsub.checks.simulation import typed_graph
from trtsub.compiler.build.backend_choice import BackendChoice
from trtsub.compiler.build.checking import Checker, unrun
from trtsub.compiler.emitting import build_entry
from trtsub.compiler.hints import cost_by_manifest, hints_for
from trtsub.compiler.kernels import in_the_models_names
from trtsub.compiler.options import Options
from trtsub.cpu import Cpu
from trtsub.errors import CompileError, OptionError
from trtsub.report import Report

_OPTIONS = (
    "backend",
    "device",
    "target",
    "workspace",
    "optimization_level",
    "build_timeout",
    "plugin_libraries",
    "cache_dir",
    "check",
    "op_libraries",
)
_log = logging.getLogger("trtsub")


def rebuild(bundle: PathLike, **options: Any) -> Report:
    """Keeps the segments, ranges and precision. If an engine fails, the bundle stays as it was."""
    if unknown := options.keys() - _OPTIONS:
        raise OptionError(
            f"rebuild has no option '{min(unknown)}'. It takes: {', '.join(_OPTIONS)}."
        )
    old = Bundle(bundle)
    manifest, was = old.manifest, old.manifest.build
    kept = was.model_dump(include={"precision", "workspace", "optimization_level"})
    is_automatic = BACKENDS.get(was.backend) in AUTOMATIC
    given = {name: value for name, value in options.items() if value is not None}
    chosen = Options.read(kept | {"backend": "auto" if is_automatic else was.backend} | given)
    with (
        staging(old.path.resolve()) as folder,
        BackendChoice(chosen.backend, chosen.build_settings, chosen.build_timeout) as choice,
    ):
        worker = choice.worker()
        if was.backend in BACKENDS and BACKENDS[was.backend].limits != worker.backend.limits:
            raise OptionError(f"The segments were cut for {was.backend}. Compile the model again.")
        for name in manifest.files.keys() - {each.plan for each in manifest.program.walk()}:
            (folder / name).write_bytes(old.view(name))
        now = manifest.model_copy(update={"build": build_entry(worker.identity(), chosen)})
        draft = Draft(now, folder, {name: folder / name for name in manifest.files})
        kernels = _build(draft, worker)
        checked = _check(draft, worker, chosen)
        program = manifest.program.with_changes(
            lambda each: {"kernels": kernels.get(each.name), "checked": checked.get(each.name)}
        )
        updated = now.model_copy(update={"program": program})
        return Report(publish(folder, updated, old.path.resolve()))


def _build(draft: Draft, worker: Worker) -> dict[str, Kernels | None]:
    segments = list(draft.manifest.program.walk())
    names = [node.name for segment in segments for node in segment.nodes]
    engines, kernels = [(each, each.engine) for each in segments if each.engine], {}
    for number, (segment, engine) in enumerate(engines, 1):
        _log.info("Building engine %d of %d", number, len(engines))
        source, plan = draft.read(str(segment.source)), draft.path / str(segment.plan)
        profiles = [OptimizationProfile(e.shapes, e.values) for e in engine.profiles.values()]
        job = Job(
            source, draft.path, engine.shapes, engine.values, plan, profiles, engine.allows_tf32
        )
        outcome = worker.attempt(job)
        if outcome.failure:
            raise _failure(f"{worker.backend.name} cannot build {segment.name}", outcome.failure)
        built = onnx.ModelProto.FromString(source)
        kernels[segment.name] = in_the_models_names(outcome.kernels, built, names)
    return kernels


def _check(draft: Draft, worker: Worker, options: Options) -> dict[str, Checked]:
    manifest = draft.manifest
    engines = [each for each in manifest.program.walk() if each.engine]
    if not (options.check and worker.identity().runs_here):
        # The parser was checked on these same nodes when they were compiled.
        parsed = {each.name for each in engines if each.checked and each.checked.by}
        return {e.name: unrun(options.check, e.name in parsed, has_plan=True) for e in engines}
    cpu = Cpu(op_libraries=options.op_libraries)
    graph = typed_graph(draft.read(REFERENCE_FILE), draft.path, cpu)
    hints = hints_for(graph, cost_by_manifest(manifest, graph))
    checker = Checker(worker, cpu, (), hints, draft.path.parent)
    recording, checked = checker.record(draft), {}
    # A quantized model has the tolerance of 8 bits, whatever its precision.
    usual = manifest.usual_tolerance or TOLERANCES[manifest.build.precision]
    is_exact = not manifest.inexact and usual <= TOLERANCES["tf32"]
    for segment in engines:
        _log.info("Checking %s", segment.name)
        failure, checked[segment.name] = checker.check(draft, segment, recording, Form(is_exact))
        if failure:
            raise _failure(f"{worker.backend.name} gets {segment.name} wrong", failure)
    return checked


def _failure(what: str, why: str) -> CompileError:
    return CompileError(
        f"{what}: {why}. Compile the bundle's model.onnx here, which finds the cuts that this "
        "machine needs."
    )
