"""`trtsub.compile` and `trtsub.explain`, and the loop that is the heart of both."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from trtsub.backend_rules import rules_for
from trtsub.bundle.draft import Draft
from trtsub.bundle.reading import PathLike, is_bundle, read_manifest
from trtsub.bundle.writing import publish, staging
from trtsub.checks.reference.recorder import ReferenceRecorder
from trtsub.compiler.build.backend_choice import BackendChoice
from trtsub.compiler.build.builder import Builder
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.emit.drafting import Drafter
from trtsub.compiler.emit.emitting import emit, write_files
from trtsub.compiler.emit.gates import Gates, enforce
from trtsub.compiler.judges.accuracy import tolerances_for
from trtsub.compiler.judges.inaccurate import inaccurate
from trtsub.compiler.judges.refused import refused
from trtsub.compiler.judges.request_hints import cost_by_ranges, hints_for
from trtsub.compiler.judges.search_log import SearchLog
from trtsub.compiler.judges.slow import slow
from trtsub.compiler.judges.unanswered import unanswered
from trtsub.compiler.judges.unprofitable import unprofitable
from trtsub.compiler.judges.wrong import wrong
from trtsub.compiler.lowering import Lowering
from trtsub.compiler.observations import Observations
from trtsub.compiler.options import Options
from trtsub.compiler.partition import marker_for, partition
from trtsub.compiler.passes import Passes
from trtsub.compiler.prepare import prepare
from trtsub.compiler.prepared import Prepared
from trtsub.errors import OptionError, listing
from trtsub.frontend.loading import ModelLike, digests_of_files
from trtsub.ir.weights import Weights
from trtsub.options.readers import path_of, yes_or_no
from trtsub.precision.quantization.calibration import save_scales
from trtsub.report import Report

_log = logging.getLogger("trtsub")


def compile(model: ModelLike, bundle: PathLike, **options: Any) -> Report:
    """Compiles a model into the folder `bundle`, in place of any older bundle there."""
    chosen = Options.for_compile(options)
    destination = path_of("bundle", bundle).resolve()
    with staging(destination) as folder:
        weights = Weights(folder)
        draft = _compile_with_backend(weights, model, chosen, makes_plans=True)
        _log.info("Writing the bundle")
        write_files(draft, weights)
        manifest = draft.manifest.model_copy(update={"model_files": digests_of_files(model)})
        return Report(publish(folder, manifest, destination))


def explain(model: ModelLike, *, build: bool = False, **options: Any) -> Report:
    """What `compile` would do, or what it did for a bundle. Only `build` makes it final."""
    path = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    if path and path.is_dir() and is_bundle(path):
        return _explain_bundle(path, options)
    chosen, build = Options.for_compile(options), yes_or_no("build", build)
    with tempfile.TemporaryDirectory(prefix="trtsub-") as holder:
        folder = Path(holder, "bundle")
        folder.mkdir()
        weights = Weights(folder, hollow=not (build or chosen.has_samples))
        manifest = _compile_with_backend(weights, model, chosen, makes_plans=build).manifest
    no_files = dict.fromkeys(("source", "plan", "original", "host", "whole", "check_requests"))
    program = manifest.program.with_changes(lambda segment: no_files)
    return Report(manifest.model_copy(update={"program": program}), provisional=not build)


def _explain_bundle(path: Path, options: dict[str, Any]) -> Report:
    manifest = read_manifest(path)
    given = {name: value for name, value in options.items() if value is not None}
    if others := [name for name in given if name not in Gates.model_fields]:
        raise OptionError(f"'{path}' is a compiled bundle, so {listing(others)} cannot apply.")
    enforce(Gates.read(given), manifest)
    return Report(manifest)


def _compile_with_backend(
    weights: Weights, model: ModelLike, options: Options, makes_plans: bool
) -> Draft:
    scratch = weights.folder.parent
    with BackendChoice(options.backend, options.build_settings, options.build_timeout) as choice:
        _log.info("Reading the model")
        prepared = prepare(model, options, weights, scratch)
        if "precision" not in options.model_fields_set:
            options = options.model_copy(update={"precision": prepared.own_precision})
        # A tolerance for a misspelt output is refused before anything is built.
        tolerances_for(prepared, options, options.precision.tolerance)
        builder = Builder(choice.worker(), weights, scratch, options.cache_dir, makes_plans)
        draft = compile_model(prepared, options, builder, scratch)
    builder.cache.trim()
    enforce(options, draft.manifest)
    return draft


def compile_model(prepared: Prepared, options: Options, builder: Builder, scratch: Path) -> Draft:
    """Makes candidates until no judge objects. Decisions only grow, so the loop ends."""
    backend, identity = builder.backend, builder.identity
    rules = rules_for(backend, options.build_settings, identity, builder.worker.supports)
    marker = marker_for(prepared, options, backend, rules, identity.generation)
    drafter = Drafter(prepared, options, identity)
    hints = hints_for(prepared.graph, prepared.inputs, cost_by_ranges(prepared))
    recorder = ReferenceRecorder(
        builder.worker, prepared.cpu, prepared.samples.files, hints, scratch
    )
    # Without plans, as for `explain`, the weights may not have been read.
    observed = Observations(prepared, options, drafter, recorder if builder.makes_plans else None)
    lowering = Lowering(prepared, options, backend.limits, rules, observed)
    passes = Passes(prepared, options, rules, lowering)

    decisions, log = Decisions(), SearchLog()
    while True:
        program = partition(marker.mark(decisions), decisions, prepared, options, backend, rules)
        lowering.observe(program)
        engines = builder.build(passes.apply(program, decisions))
        candidate = Candidate(
            program,
            engines,
            decisions,
            prepared,
            options,
            lowering,
            passes,
            builder,
            drafter,
            recorder,
            log,
        )
        found = (
            refused(candidate)
            or unprofitable(candidate)
            or unanswered(candidate)
            or wrong(candidate)
            or inaccurate(candidate)
            or slow(candidate)
        )
        if not found:
            break
        decisions |= found

    if options.save_scales:
        save_scales(options.save_scales, observed.thresholds)
    return emit(candidate, rules, marker.warnings)
