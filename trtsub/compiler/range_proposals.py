"""What the drop-in session asks before a compile: ranges for a model, and if it has a cache."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtsub.compiler.options import Options
from trtsub.compiler.prepare import ranging_for, typed_graph
from trtsub.decoder.detect import find_caches
from trtsub.errors import OptionError
from trtsub.frontend.loading import ModelLike, load_model
from trtsub.ir.weights import Weights
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.ranges.input_ranges import Given
from trtsub.shapes.ranges.proposals.by_request import InputShapes, guesses_by_request
from trtsub.shapes.ranges.proposals.proposer import propose
from trtsub.values import Value

ProposedRanges = dict[str, tuple[tuple[Any, ...], ...]]


def has_a_cache(model: ModelLike, options: Mapping[str, Any]) -> bool:
    """Whether `context` can apply to the model."""
    chosen = Options.for_compile(options)
    with tempfile.TemporaryDirectory() as folder:
        weights, operators = Weights(Path(folder), hollow=True), Operators(chosen.op_libraries)
        graph, *_ = typed_graph(load_model(model, weights), weights, operators, chosen.converters)
        return bool(find_caches(graph))


def propose_ranges(
    model: ModelLike,
    seen: Sequence[Mapping[str, Value]],
    options: Mapping[str, Any],
    earlier: Sequence[InputShapes] = (),
) -> ProposedRanges:
    """The min, opt and max of each dynamic input, with headroom around the requests that were seen.

    `earlier` holds the ends of an earlier proposal. They stay in range, and get no more headroom.
    It is empty if a compile would take no such ranges.
    """
    samples = {"samples": options.get("samples") or seen}
    chosen = Options.for_compile({**options, **samples})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights, operators = Weights(folder), Operators(chosen.op_libraries)
        proto = load_model(model, weights)
        graph, *_ = typed_graph(proto, weights, operators, chosen.converters)
        ranging = ranging_for(proto, graph, operators, chosen)

        def fault_in(guess: Given) -> str:
            """Deriving the ranges as a compile does also sees a position run past its table."""
            shapes = {**(chosen.shapes or {}), **_points(guess)}
            try:
                ranging.ranges(chosen.model_copy(update={"shapes": shapes}), folder)
            except OptionError as error:
                return str(error)
            return ""

        found = propose(
            guesses_by_request(graph, ranging.inputs, operators, seen, earlier), fault_in
        )
    return _points(found.ranges) if found and not found.fault else {}


def _points(given: Given) -> ProposedRanges:
    return {name: each.points for name, each in given.shapes.items()}
