"""Other right answers to a request: what a segment gives when it rounds in another way."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from trtsub.bundle.draft import Draft
from trtsub.checks.simulation import typed_graph
from trtsub.checks.watching import Values
from trtsub.cpu import Cpu
from trtsub.graph.cutting import cut
from trtsub.graph.index import Graph, Node
from trtsub.graph.op_facts import READS_SHAPE_ONLY
from trtsub.precision.lists import MOVEMENT
from trtsub.precision.rounding import with_explicit_rounding

# How far a right kernel may be off, relatively, in each type.
_JITTER = {"float32": 4e-6, "float16": 1e-3}
_RUNS = 4
# Among equal values, these may pick any.
_ORDERING = "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"


class Variants:
    """`unrounded` is the engine's ONNX before it was lowered, where that should equal the original.

    Rounding is then measured from it, so that a wrong converter does not pass for noise.
    """

    def __init__(self, draft: Draft, cpu: Cpu, is_exact: bool, unrounded: bytes | None) -> None:
        self._draft, self._cpu = draft, replace(cpu, optimize=False)
        self._is_exact, self._unrounded = is_exact, unrounded
        self._sessions: dict[Graph, Any] = {}

    def __call__(self, inputs: Values, expected: Values) -> Iterator[tuple[Values, Values]]:
        """Each variant's outputs, with those that they stray from."""
        for graph, runs, base in self._graphs:
            # ONNX Runtime may lack a kernel for a variant, which then excuses nothing.
            with contextlib.suppress(Exception):
                origin = self._run(base, inputs) if base else expected
                for _ in range(runs):
                    yield self._run(graph, inputs), origin

    def _run(self, graph: Graph, inputs: Values) -> Values:
        if graph not in self._sessions:
            self._sessions[graph] = self._cpu.open(cut(graph).SerializeToString(), self._draft.path)
        session = self._sessions[graph]
        feed = {each.name: inputs[each.name] for each in session.get_inputs()}
        return dict(zip(graph.outputs, session.run(None, feed), strict=True))

    @cached_property
    def _graphs(self) -> list[tuple[Graph, int, Graph | None]]:
        draft, (segment,) = self._draft, self._draft.manifest.program.segments

        def read(model: bytes) -> Graph:
            return with_explicit_rounding(typed_graph(model, draft.path, self._cpu))

        forms: list[tuple[Graph, Graph | None]] = [(read(draft.read(str(segment.original))), None)]
        if not self._is_exact:
            base = read(self._unrounded) if self._unrounded else None
            forms.insert(0, (read(draft.read(str(segment.source))), base))
        plain = [(graph, 1, base) for graph, base in forms]
        return plain + [(_jittered(graph), _RUNS, base) for graph, base in forms]


def _jittered(graph: Graph) -> Graph:
    """With noise on each number that is computed from data. What sizes give stays exact."""
    graph = graph.overlay()
    from_data, opset = set(graph.inputs), max(graph.opsets[""], 11)

    def noisy(nodes: list[Node], source: str, result: str, op: str) -> None:
        size, centre = _JITTER[graph.tensor(source).dtype], float(op == "Mul")
        noise, seed = graph.names.fresh("noise"), float(len(from_data))
        ends = {"low": centre - size, "high": centre + size, "seed": seed}
        nodes.append(graph.new_node("RandomUniformLike", [source], noise, opset, **ends))
        nodes.append(graph.new_node(op, [source, noise], result, opset))

    def twin(name: str) -> str:
        return graph.add_like(graph.names.fresh(name), name, graph.tensor(name).dtype)

    def rewrite(nodes: Iterable[Node]) -> list[Node]:
        rewritten: list[Node] = []
        for node in nodes:
            if node.op in READS_SHAPE_ONLY or from_data.isdisjoint(node.reads):
                rewritten.append(node)
                continue
            from_data.update(node.writes, *(body.inputs for body in node.bodies.values()))
            inputs = list(node.inputs)
            scores = int(node.op == "NonMaxSuppression")
            if node.op in _ORDERING and graph.tensor(inputs[scores]).dtype in _JITTER:
                inputs[scores] = twin(node.inputs[scores])
                noisy(rewritten, node.inputs[scores], inputs[scores], "Add")
            rounds = not node.bodies and node.op not in MOVEMENT - {"Resize"}
            exact = {n: twin(n) for n in node.writes if rounds and graph.tensor(n).dtype in _JITTER}
            inner = node.with_bodies(lambda body: rewrite(body.nodes))
            rewritten.append(inner.rewired(inputs, [exact.get(n, n) for n in node.outputs]))
            for name, source in exact.items():
                noisy(rewritten, source, name, "Mul")
        return rewritten

    return replace(graph, nodes=tuple(rewrite(graph.nodes)))
