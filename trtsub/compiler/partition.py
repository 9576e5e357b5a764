"""Decides which nodes go into which engine: marks them by the rules, and partitions the marks."""

from collections.abc import Mapping

from trtsub.backend_rules import Rules
from trtsub.backends.protocol import Backend
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.options import Options
from trtsub.compiler.prepared import Prepared
from trtsub.converters.arithmetic.empty_mean import EmptyMean
from trtsub.converters.control_flow.independent_iterations import IndependentIterations
from trtsub.converters.conversions import Conversions
from trtsub.converters.library import built_in
from trtsub.converters.masks.masked_rows import PaddedSelection
from trtsub.ir.index import Graph, live_nodes
from trtsub.partition.cost import Estimator
from trtsub.partition.marking import Marker
from trtsub.partition.partitioner import Partitioner
from trtsub.partition.refusals import Refusal, amplifier_splits, size_splits
from trtsub.partition.segments import Program
from trtsub.partition.units import Mark
from trtsub.tellers.empty_inputs import EmptyInputTeller
from trtsub.tellers.exclusions import ExclusionTeller
from trtsub.tellers.rules import default_rules, paddle_rules
from trtsub.tellers.skip_quant import SkipQuantTeller

_FOR_THE_CPU = Mark(
    Refusal("cost", "it computes sizes that the host needs", "offload=all keeps it in an engine")
)
_FEEDS_FLOAT64 = Mark(
    Refusal("neighbour", "it feeds nodes in float64, and would need an engine of its own")
)
_CHOOSES_A_STEP = Mark(
    Refusal("limit", "it chooses between a decoder's first step and its later ones, each an engine")
)


def marker_for(
    prepared: Prepared, options: Options, backend: Backend, rules: Rules, generation: int
) -> Marker:
    """The user's tellers and converters come first, then the backend's, then the built-in ones."""
    wishes = [
        ExclusionTeller(options.cpu_ops, options.cpu_nodes),
        SkipQuantTeller(options.skip_quant),
        *options.tellers,
        *(paddle_rules(prepared.graph, generation) if options.rules == "paddle" else ()),
    ]
    limits = [*rules.tellers, *default_rules(backend.limits), EmptyInputTeller(prepared.ranges)]
    padding = PaddedSelection(
        prepared.ranges, Estimator(prepared.ranges, backend.costs).worth_padding
    )
    converters = [
        *options.converters,
        # A size that depends on data makes the host wait only for a device that runs beside it.
        *([padding] if backend.costs.asynchronous else ()),
        EmptyMean(prepared.ranges),
        IndependentIterations(prepared.graph, prepared.ranges),
        *rules.converters,
        *built_in(),
    ]
    return Marker(prepared.ranked, wishes, limits, Conversions(converters, prepared.operators))


def partition(
    marks: Mapping[str, Mark],
    decisions: Decisions,
    prepared: Prepared,
    options: Options,
    backend: Backend,
    rules: Rules,
) -> Program:
    if prepared.decoder and (choice := prepared.decoder.choice):
        marks = {**marks, choice.name: _CHOOSES_A_STEP}
    estimator = Estimator(prepared.ranges, backend.costs)
    in_file_order = options.order == "file"
    partitioner = Partitioner(
        prepared.ranges, backend.limits, in_file_order, estimator.worth_overlapping
    )
    for_sizes = size_splits(prepared.graph, rules.fixed_sizes) if rules.fixed_sizes else frozenset()
    splits = decisions.splits | for_sizes | amplifier_splits(prepared.graph)
    size_writers = {name for split in for_sizes for name in split.after}
    if options.offload == "profitable" and not (options.require_full or prepared.decoder):
        placed = (node for node in prepared.graph.nodes if not marks[node.name].refusal)
        losses = ((node.name, estimator.multiplied_work(node)) for node in placed)
        marks = {**marks, **{name: Mark(why) for name, why in losses if why}}
    if feeders := _feeders_of_float64(prepared.graph, marks, estimator):
        # With as many engines either way, they stay where they are.
        choices = marks, {**marks, **dict.fromkeys(feeders, _FEEDS_FLOAT64)}
        marks = min(
            choices, key=lambda e: len(partitioner.partition(prepared.ranked, e, splits).engines)
        )
    while True:
        program = partitioner.partition(prepared.ranked, marks, splits)
        # A decoder's engine has a model of its own for what the host does.
        weighs = weighs_cost(program, options) and not prepared.decoder
        moved = estimator.sizes_for_the_cpu(program, size_writers) if weighs else []
        if not moved:
            return program
        marks = {**marks, **{unit.node.name: _FOR_THE_CPU for unit in moved}}


def _feeders_of_float64(graph: Graph, marks: Mapping[str, Mark], estimator: Estimator) -> set[str]:
    """The few engine nodes that lie between the request and a table in float64."""
    found: set[str] = set()
    for node in graph.nodes:
        dtypes = [{graph.tensor(n).dtype for n in names} for names in (node.reads, node.writes)]
        starts_float64 = "float64" in dtypes[1] - dtypes[0]
        if starts_float64 and marks[node.name].refusal:
            before = [e for e in live_nodes(graph.nodes, node.reads) if not marks[e.name].refusal]
            found |= {each.name for each in before} if estimator.is_slight(before) else set()
    return found


def weighs_cost(program: Program, options: Options) -> bool:
    """Whether an engine that does not pay goes to the CPU. A whole model never does."""
    is_whole = [each.is_engine for each in program.segments if each.units] == [True]
    return options.offload == "profitable" and not (is_whole or options.require_full)
