"""`trtsub.compile` and `trtsub.explain`."""

import logging
import os
import tempfile
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from trtsub.bundle.manifest import Manifest
from trtsub.bundle.reading import PathLike, is_bundle, read_manifest
from trtsub.bundle.writing import publish, staging
from trtsub.compiler.build.backend_choice import BackendChoice
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.emitting import write_files
from trtsub.compiler.gates import Gates, enforce
from trtsub.compiler.options import Options, read_option
from trtsub.compiler.preparing import prepare
from trtsub.compiler.stages import Stages
from trtsub.errors import OptionError, listing
from trtsub.formats import other_format
from trtsub.graph.loading import ModelLike, digests_of_files
from trtsub.graph.weights import Weights
from trtsub.precision.calibration import save_scales
from trtsub.precision.widening import is_in_fp16
from trtsub.report import Report
from trtsub.settings import path_of

_log = logging.getLogger("trtsub")


def compile(model: ModelLike, bundle: PathLike, **options: Any) -> Report:
    """Compiles a model into the folder `bundle`, in place of any older bundle there."""
    chosen = Options.read(options)
    destination = path_of("bundle", bundle).resolve()
    with staging(destination) as folder:
        manifest = _run(model, chosen, folder, build=True, keep=True)
        manifest = manifest.model_copy(update={"model_files": digests_of_files(model)})
        return Report(publish(folder, manifest, destination))


def explain(model: ModelLike, *, build: bool = False, **options: Any) -> Report:
    """What `compile` would do, or what it did for a bundle. Only `build` makes it final."""
    path = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    if path and path.is_dir() and (is_bundle(path) or not other_format(path)):
        return _explain_bundle(path, options)
    chosen = Options.read(options)
    with tempfile.TemporaryDirectory(prefix="trtsub-") as holder:
        folder = Path(holder, "bundle")
        folder.mkdir()
        return Report(_run(model, chosen, folder, build, keep=False), provisional=not build)


def _explain_bundle(path: Path, options: dict[str, Any]) -> Report:
    manifest, gates = read_manifest(path), {each.name for each in fields(Gates)}
    given = {name: value for name, value in options.items() if value is not None}
    if others := [name for name in given if name not in gates]:
        raise OptionError(f"'{path}' is a compiled bundle, so {listing(others)} cannot apply.")
    enforce(Gates(**{name: read_option(name, value) for name, value in given.items()}), manifest)
    return Report(manifest)


def _run(model: ModelLike, options: Options, folder: Path, build: bool, keep: bool) -> Manifest:
    scratch = folder.parent
    weights = Weights(folder, hollow=not (build or options.has_samples))
    with BackendChoice(options.backend, options.build_settings, options.build_timeout) as choice:
        _log.info("Reading the model")
        prepared = prepare(model, options, weights, scratch)
        if not options.has_precision and is_in_fp16(prepared.graph):
            options = replace(options, precision="fp16")
        stages = Stages(prepared, options, choice.worker(), scratch, build)
        decisions = Decisions()
        while True:
            program = stages.partition(stages.mark(decisions), decisions)
            engines = stages.build(program, decisions)
            found = (
                stages.refused(engines, decisions)
                or stages.unprofitable(program)
                or stages.wrong(program, engines, decisions)
                or stages.inaccurate(program, engines, decisions)
                or stages.slow(program, engines)
            )
            if not found:
                break
            decisions |= found
        draft = stages.emit(program, engines, decisions)
    stages.trials.finish()
    if options.save_scales:
        save_scales(options.save_scales, stages.lowering.observed.thresholds)
    enforce(options, draft.manifest)
    if not keep:
        no_files = dict.fromkeys(("source", "plan", "original"))
        entry = draft.manifest.program.with_changes(lambda segment: no_files)
        return draft.manifest.model_copy(update={"program": entry})
    _log.info("Writing the bundle")
    write_files(prepared, draft)
    return draft.manifest
