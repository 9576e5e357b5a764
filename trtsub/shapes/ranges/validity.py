"""Finds a min, opt or max that the model itself cannot run."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trtsub.backends.cpu import Cpu
from trtsub.errors import OptionError, listing
from trtsub.ir.cutting import cut
from trtsub.ir.index import Graph, Node, walk
from trtsub.requests.feeds import Port, made_up
from trtsub.shapes.inference.operators import OperatorError
from trtsub.shapes.ranges.indices import Indices
from trtsub.shapes.ranges.input_ranges import Range
from trtsub.shapes.ranges.probe import OPT, Probe

_POINTS = "min", "opt", "max"
_LARGEST_TRIAL_BYTES = 1 << 30


@dataclass(frozen=True)
class Fault:
    node: Node
    why: str


def first_fault(graph: Graph, probe: Probe) -> Fault | None:
    """The first node that the probe's shapes do not fit, leaving out sizes that were guessed."""
    guessed, indices = set(probe.guessed), Indices(graph, probe.tensors)
    for node in graph.nodes:
        is_guess = not guessed.isdisjoint(node.reads)
        if not is_guess and (why := _why_invalid(node, graph, probe) or indices.why_outside(node)):
            return Fault(node, why)
        if is_guess or node.bodies:
            guessed.update(name for each in walk([node]) for name in each.writes)
    return None


def check_points(
    graph: Graph,
    ports: Sequence[Port],
    inputs: Mapping[str, Range],
    probes: Sequence[Probe],
    cpu: Cpu,
) -> list[str]:
    """Raises for a point that ONNX Runtime fails on too. Returns warnings of those in doubt."""
    warnings = []
    has_sampled = any(each.sampled for each in inputs.values())
    for point, probe in enumerate(probes if inputs else ()):
        if (fault := first_fault(graph, probe)) is None:
            continue
        runs = _runs_on_the_cpu(graph, ports, probe, fault, cpu)
        # The smallest sizes of several samples need not be a request, through no fault of the user.
        if runs is False and (point == OPT or not has_sampled):
            raise OptionError(_refusal(_POINTS[point], fault, ports, inputs, probe))
        if not runs:
            warnings.append(
                f"At the {_POINTS[point]} shapes, node '{fault.node.name}' is invalid, so the "
                f"range may be wrong for this model: {fault.why}"
            )
    return warnings


def _why_invalid(node: Node, graph: Graph, probe: Probe) -> str:
    if node.name in probe.failures or node.bodies or node.substitute:
        return probe.failures.get(node.name, "")
    if all(graph.tensor(name).sized for name in node.reads):
        return ""
    if node.qualified_op == "Reshape":
        # ONNX takes a Reshape's target on trust.
        data, result = probe.tensors[node.inputs[0]], probe.tensors[node.writes[0]]
        if data.sized and result.sized and data.size != result.size:
            return f"{data.size} elements do not fill the shape {list(result.dims or ())}"
    if node.qualified_op == "Conv":
        # And a Conv's channels.
        given, weights = (probe.tensors[name].dims for name in node.inputs[:2])
        if given and weights and given[1] != (taken := weights[1] * node.attrs.get("group", 1)):
            return f"it takes {taken} channels, and gets {given[1]}"
    # The probe passes over a node whose outputs have one shape for every request.
    if all(graph.tensor(name).sized for name in node.writes):
        try:
            probe.operators.infer(node, probe.tensors)
        except OperatorError as error:
            return str(error)
    return ""


def _runs_on_the_cpu(
    graph: Graph, ports: Sequence[Port], probe: Probe, fault: Fault, cpu: Cpu
) -> bool | None:
    """None if ONNX Runtime cannot be asked. It runs some nodes that their schemas refuse."""
    earlier = graph.nodes[: graph.nodes.index(fault.node)]
    tensors = [probe.tensors[n] for n in (*graph.inputs, *(n for e in earlier for n in e.writes))]
    if any(each.sized and each.nbytes > _LARGEST_TRIAL_BYTES for each in tensors):
        return None
    given = {port.name: probe.tensors[port.name] for port in ports}
    request = {(name, "shape"): each.dims for name, each in given.items() if each.dims is not None}
    request |= {(n, "values"): e.value.tolist() for n, e in given.items() if e.value is not None}
    # Its optimizer may remove the node, or may be all that fails.
    for optimize in False, True:
        try:
            feed, model = made_up(ports, request), cut(graph).SerializeToString()
            session = replace(cpu, optimize=optimize).open(model, graph.weights.folder)
        except Exception:
            return None
        with contextlib.suppress(Exception):
            session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
            return True
    return False


def _refusal(
    point: str, fault: Fault, ports: Sequence[Port], inputs: Mapping[str, Range], probe: Probe
) -> str:
    def sizes(name: str) -> str:
        shape = probe.tensors[name].shape
        return "?" if shape is None else "x".join(str(each) for each in shape) or "scalar"

    alike: dict[str, list[str]] = {}
    for name in inputs:
        alike.setdefault(sizes(name), []).append(name)
    request = "; ".join(f"{listing(names, 2)}: {shape}" for shape, names in alike.items())
    derived = (
        f" '{label}' was computed as {found.formula.text}. If its name misleads, give it a formula "
        f"or a range of its own: --dim '{label}=...'."
        for port in ports
        for axis, found in (inputs[port.name].derived if port.name in inputs else {}).items()
        for label in (port.shape or ())[axis : axis + 1]
    )
    return (
        f"The model cannot run its {point} shapes ({request}). {fault.node.op} node "
        f"'{fault.node.name}' gets {listing(map(sizes, fault.node.reads), 6)}: "
        f"{fault.why.rstrip('. ')}. Each of min, opt and max must be a valid request."
        f"{''.join(dict.fromkeys(derived))}"
    )
