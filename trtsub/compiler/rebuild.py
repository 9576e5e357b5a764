"""`trtsub.rebuild`: new plans for this machine, from a bundle alone."""

import logging
import shutil
from typing import Any

import onnx

from trtsub.backends import AUTOMATIC, BACKENDS
from trtsub.backends.cpu import Cpu
from trtsub.backends.protocol import Kernels
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import REFERENCE_FILE, Checked
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.bundle.writing import publish, staging
from trtsub.checks.engine_check import Relation
from trtsub.checks.stored_graphs import typed_graph
from trtsub.compiler.backend_choice import BackendChoice
from trtsub.compiler.builder import Builder, Built, Failure, not_run
from trtsub.compiler.drafting import build_entry
from trtsub.compiler.engine_source import EngineSource
from trtsub.compiler.hints import cost_by_manifest, hints_for
from trtsub.compiler.kernels import in_the_models_names
from trtsub.compiler.options import Options
from trtsub.compiler.recorder import ReferenceRecorder
from trtsub.errors import CompileError, OptionError
from trtsub.graph.weights import Weights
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
    chosen = Options.for_compile(
        kept | {"backend": "auto" if is_automatic else was.backend} | given
    )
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
        # The point is to build anew, so no plan comes from the cache.
        builder = Builder(worker, Weights(folder), folder.parent, cache_dir=None)
        kernels = _build(draft, builder)
        checked = _check(draft, builder, chosen)
        program = manifest.program.with_changes(
            lambda each: {"kernels": kernels.get(each.name), "checked": checked.get(each.name)}
        )
        updated = now.model_copy(update={"program": program})
        return Report(publish(folder, updated, old.path.resolve()))


def _build(draft: Draft, builder: Builder) -> dict[str, Kernels | None]:
    """Writes each engine's plan into the draft's folder, and returns its kernels."""
    segments = {each.name: each for each in draft.manifest.program.walk()}
    nodes = [node.name for segment in segments.values() for node in segment.nodes]
    sources = {
        name: EngineSource(onnx.ModelProto.FromString(draft.read(str(each.source))), each.engine)
        for name, each in segments.items()
        if each.engine
    }
    results, kernels = builder.build(sources), {}
    for name, result in results.items():
        if isinstance(result, Failure):
            raise _failure(f"{builder.backend.name} cannot build {name}", result)
    for name, built in results.items():
        assert isinstance(built, Built)
        shutil.copyfile(str(built.plan), draft.path / str(segments[name].plan))
        kernels[name] = in_the_models_names(built.kernels, built.source.model, nodes)
    return kernels


def _check(draft: Draft, builder: Builder, options: Options) -> dict[str, Checked]:
    manifest = draft.manifest
    engines = [each for each in manifest.program.walk() if each.engine]
    if not (options.check and builder.runs_plans):
        # The parser was checked on these same nodes when they were compiled.
        parsed = {each.name for each in engines if each.checked and each.checked.by}
        return {e.name: not_run(options.check, e.name in parsed, has_plan=True) for e in engines}
    cpu = Cpu(op_libraries=options.op_libraries)
    graph = typed_graph(draft.read(REFERENCE_FILE), draft.path, cpu)
    hints = hints_for(graph, manifest.inputs, cost_by_manifest(manifest, graph))
    recording = ReferenceRecorder(builder.worker, cpu, (), hints, draft.path.parent).cases(draft)
    checked = {}
    for segment in engines:
        _log.info("Checking %s", segment.name)
        result = builder.check(draft, segment, recording, Relation(manifest.is_exact(segment)), cpu)
        if isinstance(result, Failure):
            raise _failure(f"{builder.backend.name} gets {segment.name} wrong", result)
        checked[segment.name] = result
    return checked


def _failure(what: str, failure: Failure) -> CompileError:
    return CompileError(
        f"{what}: {failure.message}. Compile the bundle's model.onnx here, which finds the cuts "
        "that this machine needs."
    )
