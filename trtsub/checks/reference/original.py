"""Some of a model's own nodes on ONNX Runtime, and all the answers that are right for them."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtsub.backends.cpu import Cpu, complaint
from trtsub.errors import RequestError
from trtsub.values import Feed, Value

if TYPE_CHECKING:
    from trtsub.ir.index import Graph

# Each run gives the direction of its nudges, and the seed for those that differ by value.
_NUDGES = [(sign, seed) for seed in (1.1e6, 2.3e6, 3.7e6) for sign in (1, -1)]
_JITTERED_RUNS = 4
# A random output may repeat itself by chance, but hardly this often.
_RERUNS = 8


class Original:
    """`lowered` is the engine's ONNX, if what that gives in its own types is right too."""

    def __init__(self, model: bytes, folder: Path, cpu: Cpu, lowered: bytes | None = None) -> None:
        self._model, self._lowered, self._folder = model, lowered, folder
        self._cpu = replace(cpu, spin=False)
        self._sessions: dict[object, Any] = {}
        self._perturbed: dict[tuple[Graph, bool], Graph] = {}
        self._rounding: dict[int, Graph] = {}

    def run(self, inputs: Mapping[str, Value], optimize: bool = True) -> Feed:
        try:
            return self._run(optimize, lambda: self._model, inputs, optimize)
        except Exception as error:
            raise RequestError(f"The original model fails: {complaint(error)}") from error

    def variants(self, inputs: Feed) -> Iterator[Feed]:
        """The model's answers when each number is rounded in another way."""
        yield from self._jittered(self._graphs[0], inputs)
        yield from self.simulations(inputs)

    def simulations(self, inputs: Feed) -> Iterator[Feed]:
        """Those of the variants that come from `lowered`. Each is computed when it is asked for."""
        for graph in self._graphs[1:]:
            yield from self._answers(graph, [inputs])
            yield from self._jittered(graph, inputs)

    def with_rounded_operands(
        self, inputs: Feed, mantissa_bits: int, factor: float
    ) -> Iterator[Feed]:
        """The model's answer when only the operands of its products are rounded."""
        from trtsub.checks.reference.noise import with_rounded_operands

        if mantissa_bits not in self._rounding:
            self._rounding[mantissa_bits] = with_rounded_operands(self._graphs[0], mantissa_bits)
        graph = self._rounding[mantissa_bits]
        return self._answers(graph, [inputs | {graph.inputs[-1]: np.array(factor, np.float32)}])

    def by_one_step(self, inputs: Feed) -> Iterator[tuple[Feed, Feed]]:
        """The last form's answer, and its answer with each quantized activation one step off."""
        if self._stepped:
            graphs = self._graphs[-1], self._stepped
            yield from zip(*(self._answers(each, [inputs]) for each in graphs), strict=False)

    def near_choices(self, inputs: Feed, share: float) -> Iterator[Feed]:
        """The model's answers when the scores behind its choices are off by that share."""
        return self._nudged(self._graphs[0], inputs, share, len(_NUDGES), with_jitter=False)

    @cached_property
    def random(self) -> set[str]:
        from trtsub.ir.op_facts import random_tensors

        return random_tensors(self._graphs[0].nodes)

    @cached_property
    def chosen(self) -> set[str]:
        """The tensors that depend on a comparison of numbers."""
        from trtsub.checks.reference.noise import CHOOSING, downstream_of

        return downstream_of(self._graphs[0], CHOOSING)

    @cached_property
    def ranked(self) -> set[str]:
        """The tensors whose rows may have been picked and ordered by scores."""
        from trtsub.checks.reference.noise import downstream_of

        return downstream_of(self._graphs[0], ("Compress", "NonMaxSuppression", "NonZero", "TopK"))

    @cached_property
    def suppressed(self) -> set[str]:
        """The tensors that follow an NMS, where one close call changes all the later picks."""
        from trtsub.checks.reference.noise import downstream_of

        return downstream_of(self._graphs[0], ["NonMaxSuppression"])

    @cached_property
    def amplified(self) -> set[str]:
        from trtsub.analysis.amplifiers import amplified_tensors

        return amplified_tensors(self._graphs[0])

    @cached_property
    def _stepped(self) -> "Graph | None":
        from trtsub.checks.reference.noise import with_other_steps
        from trtsub.ir.index import walk
        from trtsub.ir.op_facts import rounds_activations

        graph = self._graphs[-1]
        return with_other_steps(graph) if any(map(rounds_activations, walk(graph.nodes))) else None

    @cached_property
    def _graphs(self) -> list["Graph"]:
        # These imports load onnx, which an answer within the tolerance never needs.
        from trtsub.checks.reference.stored_graphs import typed_graph
        from trtsub.precision.half.rounding import with_explicit_rounding

        models = filter(None, (self._model, self._lowered))
        return [with_explicit_rounding(typed_graph(e, self._folder, self._cpu)) for e in models]

    def _jittered(self, graph: "Graph", inputs: Feed) -> Iterator[Feed]:
        from trtsub.checks.reference.noise import JITTER

        types = {graph.tensor(name).dtype for node in graph.nodes for name in node.writes}
        jitter = max(JITTER[each] for each in types & JITTER.keys() | {"float32"})
        yield from self._nudged(graph, inputs, 4 * jitter, _JITTERED_RUNS, with_jitter=True)
        # A nudge takes all the values near a step to one side of it. Jitter alone parts them.
        yield from self._nudged(graph, inputs, 0, 1, with_jitter=True)

    def _nudged(
        self, graph: "Graph", inputs: Feed, share: float, runs: int, with_jitter: bool
    ) -> Iterator[Feed]:
        from trtsub.checks.reference.noise import perturbed

        if (key := (graph, with_jitter)) not in self._perturbed:
            self._perturbed[key] = perturbed(graph, with_jitter)
        form = self._perturbed[key]
        feeds = [
            inputs
            | {
                form.inputs[-2]: np.array(sign * min(share, 1), np.float32),
                form.inputs[-1]: np.array(seed, np.float32),
            }
            for sign, seed in _NUDGES[:runs]
        ]
        return self._answers(form, feeds)

    def _answers(self, graph: "Graph", feeds: list[Feed]) -> Iterator[Feed]:
        from trtsub.ir.cutting import cut

        for feed in feeds:
            # ONNX Runtime may lack a kernel for a variant, which then excuses nothing.
            with contextlib.suppress(Exception):
                yield self._run(graph, lambda: cut(graph).SerializeToString(), feed, False)

    def _run(
        self, key: object, model: Callable[[], bytes], inputs: Mapping[str, Value], optimize: bool
    ) -> Feed:
        if key not in self._sessions:
            # From the folder: ONNX Runtime takes no weights from memory for a subgraph.
            self._sessions[key] = replace(self._cpu, optimize=optimize).open(model(), self._folder)
        session = self._sessions[key]
        known = (*session.get_inputs(), *session.get_overridable_initializers())
        results = session.run(None, {e.name: inputs[e.name] for e in known if e.name in inputs})
        return {e.name: value for e, value in zip(session.get_outputs(), results, strict=True)}


@dataclass
class Case:
    """A request and its right answer. Other right answers are computed when first needed."""

    inputs: Feed
    expected: Feed
    is_made_up: bool = False
    # Without one, nothing but `expected` is right. It is not pickled.
    original: Original | None = None
    answers: dict[object, list[Feed]] = field(default_factory=dict)
    # How far some of those are from `expected`, since that takes long for a large output.
    errors: dict[object, tuple[float, float]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"original": None}

    @property
    def as_written(self) -> Feed:
        """The answer with ONNX Runtime's optimizer off. Some models do not run that way."""
        try:
            found = self._once("as written", lambda e: iter([e.run(self.inputs, optimize=False)]))
        except RequestError:
            found = self.answers["as written"] = []
        return found[0] if found else self.expected

    @property
    def variants(self) -> list[Feed]:
        return self._once("variants", lambda original: original.variants(self.inputs))

    def with_rounded_operands(self, bits: int, factor: float) -> list[Feed]:
        return self._once(
            (bits, factor), lambda each: each.with_rounded_operands(self.inputs, bits, factor)
        )

    def near_choices(self, name: str, share: float) -> list[Feed]:
        if not (self.original and name in self.original.chosen):
            return []
        return self._once(share, lambda original: original.near_choices(self.inputs, share))

    def has_ranked_rows(self, name: str) -> bool:
        return self.original is not None and name in self.original.ranked

    def follows_nms(self, name: str) -> bool:
        return self.original is not None and name in self.original.suppressed

    def is_amplified(self, name: str) -> bool:
        return self.original is not None and name in self.original.amplified

    def is_random(self, name: str) -> bool:
        """A request may turn a random op's noise off, so the output must really differ."""
        if not (self.original and name in self.original.random):
            return False
        reruns = self.answers.setdefault("reruns", [])
        for number in range(_RERUNS):
            if number == len(reruns):
                reruns.append(self.original.run(self.inputs))
            if pickle.dumps(reruns[number][name]) != pickle.dumps(reruns[0][name]):
                return True
        return False

    def _once(self, key: object, compute: Callable[[Original], Iterator[Feed]]) -> list[Feed]:
        if key not in self.answers:
            self.answers[key] = list(compute(self.original)) if self.original else []
        return self.answers[key]
