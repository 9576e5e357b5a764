"""`trtsub.check_converter`."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.bundle.reading import Bundle
from trtsub.checks.error import error_between
from trtsub.checks.reference import Reference
from trtsub.checks.requests import requests_for
from trtsub.checks.simulation import simulated_session
from trtsub.compiler.pipeline import compile
from trtsub.compiler.plugins import instances
from trtsub.converters import Converter, Decline
from trtsub.cpu import Cpu
from trtsub.errors import CompileError, OptionError
from trtsub.graph.loading import ModelLike
from trtsub.graph.op_facts import CONTROL_FLOW
from trtsub.report import Report
from trtsub.settings import library_paths, many
from trtsub.shapes.samples import SamplesLike, each_feed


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
    declines = _recording_declines(eager)
    feeds = list(each_feed(feeds))
    settings = {"samples": feeds, "cache_dir": False, "offload": "all"} | options
    settings["converters"] = [eager, *many(options.get("converters"))]
    with tempfile.TemporaryDirectory() as folder:
        report = compile(model, Path(folder, "check.trtsub"), **settings)
        bundle = Bundle(Path(folder, "check.trtsub"))
        manifest = bundle.manifest
        # A node in a body may never run, so it proves nothing.
        nodes = [n for each in manifest.program.segments for n in each.nodes]
        if not any(label in node.converters and node.op not in CONTROL_FLOW for node in nodes):
            reasons = [*declines, *manifest.warnings, *(n.reason for n in nodes if n.reason)]
            raise CompileError(
                f"{label} converted no node outside a body. "
                f"{reasons[0] if reasons else 'Its `ops` match none, or its nodes are refused.'}"
            )
        cpu = Cpu(op_libraries=library_paths("op_libraries", options.get("op_libraries")))
        requests = list(requests_for(manifest, feeds))
        if expected is None:
            expected = _original_outputs(bundle, cpu, requests)
        with simulated_session(bundle, cpu) as session:
            results = [session.run(None, feed) for feed in requests]
    counts = [len(each) if isinstance(each, list | tuple) else None for each in many(expected)]
    if counts != [len(each) for each in results]:
        raise OptionError("`expected` needs a list of all the model's outputs for each feed.")
    for number, pair in enumerate(zip(results, expected, strict=True)):
        for port, got, wanted in zip(manifest.outputs, *pair, strict=True):
            if fault := _difference(got, wanted, tolerance):
                raise CompileError(
                    f"{label} changes the output '{port.name}' of feed {number}: {fault}."
                )
    return report


def _recording_declines(converter: Any) -> list[str]:
    declines, convert = [], converter.convert

    def recorded(node: Any, graph: Any) -> Any:
        try:
            return convert(node, graph)
        except Decline as reason:
            declines.append(f"It declined: {reason}")
            raise

    converter.convert = recorded
    return declines


def _difference(got: Any, wanted: Any, tolerance: float) -> str | None:
    error, needed = error_between(got, wanted, atol=tolerance / 100)
    if needed <= tolerance:
        return None
    if isinstance(got, np.ndarray):
        kinds = [f"{each.dtype}{list(each.shape)}" for each in (got, np.asarray(wanted))]
        if kinds[0] != kinds[1]:
            return f"it is {kinds[0]}, and {kinds[1]} is expected"
    return f"the error is {error:.2g}, and the tolerance {tolerance:g}"


def _original_outputs(bundle: Bundle, cpu: Cpu, requests: Sequence[Any]) -> list[list[Any]]:
    if bundle.manifest.substituted:
        raise OptionError(
            f"ONNX Runtime lacks {bundle.manifest.substituted[0]}, so there is nothing to compare "
            "with. Give `expected` outputs, or the op's `op_libraries`."
        )
    reference = Reference(bundle, cpu)
    return [list(reference.outputs(feed, optimize=False).values()) for feed in requests]
