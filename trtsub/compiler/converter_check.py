"""`trtsub.check_converter`."""

import copy
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtsub.backends.cpu import Cpu
from trtsub.bundle.reading import Bundle
from trtsub.checks.compare.comparison import Inconclusive, Mismatch, compare
from trtsub.checks.compare.tolerances import Tolerances
from trtsub.checks.inputs.typical_requests import requests_for
from trtsub.checks.reference.answers import Reference
from trtsub.checks.reference.original import Case
from trtsub.checks.simulation import simulated_session
from trtsub.compiler.pipeline import compile
from trtsub.compiler.plugins import instances
from trtsub.converters import Converter, Decline
from trtsub.errors import CompileError, OptionError
from trtsub.frontend.loading import ModelLike
from trtsub.ir.op_facts import CONTROL_FLOW
from trtsub.options.readers import library_paths, many
from trtsub.report import Report
from trtsub.shapes.ranges.samples import SamplesLike, each_feed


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
    if feeds is None or feeds == []:
        raise OptionError("check_converter needs at least one feed to compare the outputs on.")
    feeds = list(each_feed(feeds))
    # The compile's own checks would drop a wrong converter, and hide what it changes.
    unchecked = {"check": False, "tolerance": math.inf}
    settings = {"samples": feeds, "cache_dir": False, "offload": "all"} | unchecked | options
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
        cases = _cases(bundle, cpu, requests, expected)
        with simulated_session(bundle, cpu) as session:
            for number, case in enumerate(cases):
                got = dict(
                    zip(manifest.program.outputs, session.run(None, case.inputs), strict=True)
                )
                allowed = Tolerances(tolerance, atol=tolerance / 100)
                for name, found in compare(got, case, allowed).items():
                    about = f"the output '{name}' of feed {number}"
                    if isinstance(found, Mismatch):
                        raise CompileError(
                            f"{label} changes {about}: it {found.note}, with an error of "
                            f"{found.error:.2g} for a tolerance of {tolerance:g}."
                        )
                    if isinstance(found, Inconclusive):
                        raise CompileError(
                            f"{label} cannot be checked on {about}: it {found.note}."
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


def _cases(
    bundle: Bundle, cpu: Cpu, requests: Sequence[Any], expected: Sequence[Sequence[Any]] | None
) -> list[Case]:
    names = bundle.manifest.program.outputs
    if expected is not None:
        counts = [len(each) if isinstance(each, list | tuple) else None for each in many(expected)]
        if counts != [len(names)] * len(requests):
            raise OptionError("`expected` needs a list of all the model's outputs for each feed.")
        answers = (dict(zip(names, each, strict=True)) for each in expected)
        return list(map(Case, requests, answers))
    if bundle.manifest.substituted:
        raise OptionError(
            f"ONNX Runtime lacks {bundle.manifest.substituted[0]}, so there is nothing to compare "
            "with. Give `expected` outputs, or the op's `op_libraries`."
        )
    reference = Reference(bundle, cpu)
    return [reference.trace(feed).whole for feed in requests]
