"""`trtsub.rebuild`: new plans for this machine, from a bundle alone."""

import logging
from typing import Any

import onnx

from trtsub.backends import AUTOMATIC, BACKENDS
from trtsub.backends.protocol import Job
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.bundle.writing import publish, staging
from trtsub.compiler.build.backend_choice import BackendChoice
from trtsub.compiler.kernels import in_the_models_names
from trtsub.compiler.options import Options
from trtsub.errors import CompileError, OptionError
from trtsub.report import Report

_OPTIONS = (
    "backend",
    "target",
    "workspace",
    "optimization_level",
    "build_timeout",
    "plugin_libraries",
    "cache_dir",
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
    engines = [(each, each.engine) for each in manifest.program.walk() if each.engine]
    names = [node.name for segment in manifest.program.walk() for node in segment.nodes]
    kernels = {}
    with (
        staging(old.path.resolve()) as folder,
        BackendChoice(chosen.backend, chosen.build_settings, chosen.build_timeout) as choice,
    ):
        worker = choice.worker()
        identity = worker.identity()
        if was.backend in BACKENDS and BACKENDS[was.backend].limits != worker.backend.limits:
            raise OptionError(f"The segments were cut for {was.backend}. Compile the model again.")
        for name in manifest.files.keys() - {segment.plan for segment, _ in engines}:
            (folder / name).write_bytes(old.view(name))
        for number, (segment, engine) in enumerate(engines, 1):
            _log.info("Building engine %d of %d", number, len(engines))
            source, plan = old.read(str(segment.source)), folder / str(segment.plan)
            outcome = worker.attempt(Job(source, folder, engine.shapes, engine.values, plan))
            if failure := outcome.failure:
                raise CompileError(
                    f"{identity.backend} cannot build {segment.name}: {failure}. Compile the "
                    "bundle's model.onnx here, which finds the cuts that this machine needs."
                )
            built = onnx.ModelProto.FromString(source)
            kernels[segment.name] = in_the_models_names(outcome.kernels, built, names)
        now = {
            "backend": identity.backend,
            "version": identity.version,
            "target": list(identity.target),
        }
        now |= {"workspace": chosen.workspace, "optimization_level": chosen.optimization_level}  # type: ignore[dict-item]
        updated = manifest.model_copy(
            update={
                "build": was.model_copy(update=now),
                "program": manifest.program.with_changes(
                    lambda each: {"kernels": kernels.get(each.name)}
                ),
            }
        )
        return Report(publish(folder, updated, old.path.resolve()))
