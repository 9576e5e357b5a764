"""`trtsub.compile` and `trtsub.explain`."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from trtsub.bundle.manifest import Manifest
from trtsub.bundle.reading import PathLike, read_manifest
from trtsub.bundle.writing import publish, staging
from trtsub.compiler.backend_choice import BackendChoice
from trtsub.compiler.describing import describe
from trtsub.compiler.options import Options
from trtsub.compiler.packing import check_original_nodes, pack
from trtsub.compiler.planning import Planner
from trtsub.compiler.preparing import prepare
from trtsub.compiler.trials import Trials
from trtsub.errors import CompileError, OptionError, listing
from trtsub.graph.loading import ModelLike
from trtsub.graph.weights import Weights
from trtsub.precision.calibration import save_scales
from trtsub.report import Report
from trtsub.settings import path_of

_log = logging.getLogger("trtsub")


def compile(model: ModelLike, bundle: PathLike, **options: Any) -> Report:
    """Compiles a model into the folder `bundle`, in place of any older bundle there."""
    chosen = Options.read(options)
    destination = path_of("bundle", bundle).resolve()
    with staging(destination) as folder:
        manifest = _run(model, chosen, folder, build=True, keep=True)
        return Report(publish(folder, manifest, destination))


def explain(model: ModelLike, *, build: bool = False, **options: Any) -> Report:
    """What `compile` would do, or what it did for a bundle. Only `build` makes it final."""
    if isinstance(model, str | os.PathLike) and Path(model).expanduser().is_dir():
        if given := [name for name, value in options.items() if value is not None]:
            raise OptionError(f"'{model}' is a compiled bundle, so {listing(given)} cannot apply.")
        return Report(read_manifest(Path(model).expanduser()))
    chosen = Options.read(options)
    with tempfile.TemporaryDirectory(prefix="trtsub-") as holder:
        folder = Path(holder, "bundle")
        folder.mkdir()
        return Report(_run(model, chosen, folder, build, keep=False), provisional=not build)


def _run(model: ModelLike, options: Options, folder: Path, build: bool, keep: bool) -> Manifest:
    scratch = folder.parent
    weights = Weights(folder, hollow=not build and options.samples is None)
    with BackendChoice(options.backend, options.build_settings, options.build_timeout) as choice:
        _log.info("Reading the model")
        prepared = prepare(model, options, weights, scratch)
        worker = choice.worker()
        trials = Trials(worker, weights, scratch)
        plan = Planner(prepared, options, worker, trials, scratch).settle(build)
        plan.warnings.extend(check_original_nodes(prepared, plan))
        manifest = describe(prepared, plan, options, worker.identity(), with_files=keep)
    trials.finish()
    if options.save_scales:
        save_scales(options.save_scales, plan.thresholds)
    if options.require_full:
        _require_full(manifest)
    if keep:
        _log.info("Writing the bundle")
        pack(prepared, plan)
    return manifest


def _require_full(manifest: Manifest) -> None:
    nodes = [node for segment in manifest.program.walk() for node in segment.nodes if node.reason]
    if nodes:
        lines = [f"\n  {node.op} '{node.name}': {node.reason}" for node in nodes]
        rest = f"\n  and {len(lines) - 40} more, which explain lists" if len(lines) > 40 else ""
        raise CompileError(
            f"require_full is set, but {len(nodes)} of the nodes would run on the CPU:"
            f"{''.join(lines[:40])}{rest}"
        )
