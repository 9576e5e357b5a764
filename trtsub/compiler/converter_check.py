"""`trtsub.check_converter`."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtsub.bundle.reading import Bundle
from trtsub.checks.error import error_between
from trtsub.checks.reference import Reference
from trtsub.checks.requests import requests_for
from trtsub.checks.simulation import simulated_session
from trtsub.compiler.pipeline import compile
from trtsub.compiler.plugins import instances
from trtsub.converters import Converter
from trtsub.cpu import Cpu
from trtsub.errors import CompileError, OptionError
from trtsub.graph.loading import ModelLike
from trtsub.graph.samples import SamplesLike, each_feed
from trtsub.report import Report
from trtsub.settings import library_paths


def check_converter(
    converter: Converter,
    model: ModelLike,
    feeds: SamplesLike,
    *,
    expected: Sequence[Sequence[Any]] | None = None,
    tolerance: float = 1e-5,
    **options: Any,
) -> Report:
    """Raises CompileError unless the converter applies, builds, and keeps the model's outputs.

    `expected` holds the outputs for each feed. It is needed if ONNX Runtime lacks the op.
    """
    (eager,) = map(copy.copy, instances("converter", converter, Converter))
    eager.last_resort, label = False, type(converter).__name__
    feeds = list(each_feed(feeds))
    settings = {"samples": feeds, "cache_dir": False, "require_full": True} | options
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.trtsub")
        report = compile(model, path, converters=[eager], **settings)
        bundle = Bundle(path)
        manifest = bundle.manifest
        if not any(label in n.converters for each in manifest.program.walk() for n in each.nodes):
            raise CompileError(" ".join([f"{label} converted no node.", *manifest.warnings]))
        cpu = Cpu(op_libraries=library_paths("op_libraries", options.get("op_libraries")))
        requests = list(requests_for(manifest, feeds))
        if expected is None:
            expected = _original_outputs(bundle, cpu, requests)
        with simulated_session(bundle, cpu) as session:
            results = [session.run(None, feed) for feed in requests]
    if [len(each) for each in expected] != [len(each) for each in results]:
        raise OptionError("`expected` needs a list of all the model's outputs for each feed.")
    for number, pair in enumerate(zip(results, expected, strict=True)):
        for port, got, wanted in zip(manifest.outputs, *pair, strict=True):
            error, needed = error_between(got, wanted, atol=tolerance / 100)
            if needed > tolerance:
                raise CompileError(
                    f"{label} changes the output '{port.name}' of feed {number}: "
                    f"the error is {error:.2g}, and the tolerance {tolerance:g}."
                )
    return report


def _original_outputs(bundle: Bundle, cpu: Cpu, requests: Sequence[Any]) -> list[list[Any]]:
    if bundle.manifest.substituted:
        raise OptionError(
            f"ONNX Runtime lacks {bundle.manifest.substituted[0]}, so there is nothing to compare "
            "with. Give `expected` outputs, or the op's `op_libraries`."
        )
    reference = Reference(bundle, cpu)
    return [list(reference.outputs(feed, optimize=False).values()) for feed in requests]
