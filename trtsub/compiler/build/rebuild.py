"""`trtsub.rebuild`: new plans for this machine, from a bundle alone."""

import logging
import pickle
import shutil
from dataclasses import replace
from typing import Any

import onnx

from trtsub.backend_rules import rules_for
from trtsub.backends import AUTOMATIC, BACKENDS
from trtsub.backends.cpu import Cpu
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import REFERENCE_FILE, Checked, Manifest, SegmentEntry
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.bundle.writing import publish, staging
from trtsub.checks.compare.output_errors import (
    OutputError,
    answers_of,
    output_errors,
    worst_accuracy,
    worst_multiples,
)
from trtsub.checks.compare.sessions import answer
from trtsub.checks.compare.tolerances import stored_tolerances
from trtsub.checks.engine_check import Relation
from trtsub.checks.reference.recorder import ReferenceRecorder
from trtsub.checks.reference.stored_graphs import typed_graph
from trtsub.checks.simulation import simulated_session
from trtsub.compiler.build.backend_choice import BackendChoice
from trtsub.compiler.build.builder import Builder, Built, Failure, not_run
from trtsub.compiler.build.engine_source import EngineSource
from trtsub.compiler.emit.drafting import build_entry
from trtsub.compiler.emit.kernels import in_the_models_names
from trtsub.compiler.judges.request_hints import cost_by_manifest, hints_for
from trtsub.compiler.options import Options
from trtsub.errors import CompileError, OptionError
from trtsub.ir.weights import Weights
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
_COMPILE_HERE = "Compile the bundle's model.onnx here, which finds"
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
        return Report(publish(folder, _Rebuild(draft, builder, chosen).run(), old.path.resolve()))


class _Rebuild:
    """Writes the new plans into the draft's folder."""

    def __init__(self, draft: Draft, builder: Builder, options: Options) -> None:
        self._draft, self._builder, self._options = draft, builder, options
        self._cpu = cpu = Cpu(op_libraries=options.op_libraries)
        given = options.build_settings, builder.identity, builder.worker.supports
        self._attention = rules_for(builder.backend, *given).own_attention
        self._warnings: list[str] = []
        if options.check and builder.runs_plans:
            manifest, graph = (
                draft.manifest,
                typed_graph(draft.read(REFERENCE_FILE), draft.path, cpu),
            )
            hints = hints_for(graph, manifest.inputs, cost_by_manifest(manifest, graph))
            self._recorder = ReferenceRecorder(builder.worker, cpu, (), hints, draft.path.parent)

    def run(self) -> Manifest:
        manifest = self._draft.manifest
        program = manifest.program.with_changes(lambda e: self._engine(e) if e.engine else {})
        changes = {"program": program, "warnings": [*manifest.warnings, *self._warnings]}
        manifest = manifest.model_copy(update=changes)
        is_guarded = manifest.accuracy and self._options.check and self._builder.runs_plans
        return self._with_accuracy(manifest) if is_guarded else manifest

    def _engine(self, segment: SegmentEntry) -> dict[str, Any]:
        """What changes in the engine's entry. Attention by lengths may retreat to a mask."""
        assert segment.engine
        model = onnx.ModelProto.FromString(self._draft.read(str(segment.source)))
        source, own, cache = (
            EngineSource(model, segment.engine),
            self._attention,
            segment.engine.cache,
        )
        if not (own and cache and (masked := own.with_masks(model))):
            result = self._attempt(segment, source)
        elif not own.takes_lengths or isinstance(result := self._attempt(segment, source), str):
            if own.takes_lengths:
                self._warnings.append(f"Attention takes a mask, since with lengths {result}.")
            by_mask = {"cache": cache.model_copy(update={"by_lengths": False})}
            (self._draft.path / str(segment.source)).write_bytes(masked.SerializeToString())
            result = self._attempt(
                segment, EngineSource(masked, source.entry.model_copy(update=by_mask))
            )
        if isinstance(result, str):
            raise CompileError(f"{result}. {_COMPILE_HERE} the cuts that this machine needs.")
        return result

    def _attempt(self, segment: SegmentEntry, source: EngineSource) -> dict[str, Any] | str:
        """What changes in the engine's entry, or else why it fails."""
        backend, name = self._builder.backend.name, segment.name
        built = self._builder.build({name: source})[name]
        if not isinstance(built, Built):
            return f"{backend} cannot build {name}: {built.message}"
        shutil.copyfile(str(built.plan), self._draft.path / str(segment.plan))
        if isinstance(checked := self._check(segment), Failure):
            return f"{backend} gets {name} wrong: {checked.message}"
        nodes = [node.name for each in self._draft.manifest.program.walk() for node in each.nodes]
        kernels = in_the_models_names(built.kernels, source.model, nodes)
        return {"engine": source.entry, "kernels": kernels, "checked": checked}

    def _check(self, segment: SegmentEntry) -> Checked | Failure:
        builder, draft, is_on = self._builder, self._draft, self._options.check
        if not (is_on and builder.runs_plans):
            # The parser was checked on these same nodes when they were compiled.
            was_parsed = bool(segment.checked and segment.checked.by)
            return not_run(is_on, was_parsed, True, has_requests=bool(segment.check_requests))
        _log.info("Checking %s", segment.name)
        recording = builder.once("the recording", lambda: self._recorder.cases(draft))
        relation = Relation(draft.manifest.is_exact(segment))
        return builder.check(draft, segment, recording, relation, self._cpu)

    def _with_accuracy(self, manifest: Manifest) -> Manifest:
        """A bundle keeps no samples, so this goes by made-up requests."""
        _log.info("Measuring the accuracy")
        draft, allowed = replace(self._draft, manifest=manifest), stored_tolerances(manifest, None)
        traces = self._recorder.traces("the stored cuts", draft, bool(allowed.unjudged))
        errors: list[list[OutputError]] = [[] for _ in traces.files]
        answers = answers_of(draft, traces, range(len(errors)), self._builder.worker, self._cpu)
        for number, got, trace in answers:
            errors[number] += output_errors(got, trace, allowed)
        if beyond := [n for n, each in enumerate(worst_multiples(errors, False)) if each > 1]:
            # The layers were chosen for samples, or by a metric, and may not suit such a request.
            with simulated_session(draft, self._cpu) as session:
                for number in beyond:
                    trace = traces.reference.revived(
                        pickle.loads(traces.files[number].read_bytes())
                    )
                    simulated = list(output_errors(answer(session, trace), trace, allowed))
                    if worst_multiples([simulated], False)[0] > 1:
                        errors[number] = []
        errors = list(filter(None, errors))
        found = worst_accuracy(errors, allowed, manifest.program.outputs)
        if not (found and (was := manifest.accuracy)):
            warning = "No made-up request suits the accuracy guard: run verify with real ones."
            return manifest.model_copy(update={"warnings": [*manifest.warnings, warning]})
        if max(worst_multiples(errors, False)) > 1:
            raise CompileError(
                f"The new plans have an error of {found.whole_error or found.error:.2g}, which is "
                f"beyond the bundle's tolerance. {_COMPILE_HERE} the layers that need more bits."
            )
        chosen = {"raised": was.raised, "has_fp32_sums": was.has_fp32_sums, "price": was.price}
        return manifest.model_copy(update={"accuracy": found.model_copy(update=chosen)})
