"""Finds the requests that an engine would answer wrongly, and in silence, for their values.

A backend gives zeros for an index out of range, where ONNX Runtime raises. OpenVINO wraps or rounds
large integers, and mishandles an empty Loop. Both may lose a NaN. The runtime sends such a
request to the CPU. It checks an input that is on the host as it stands, which costs the engine
nothing. For the rest, the engine counts them in one more output.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from trtsub.analysis.growth import WeightFacts
from trtsub.backend_rules import Rules
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import READS_SHAPE_ONLY, rounds_activations
from trtsub.passes.runtime_guards.fixed_masks import FixedMasks
from trtsub.passes.runtime_guards.index_checks import IndexChecks
from trtsub.passes.runtime_guards.nan_losses import KEEP_NAN, Losses
from trtsub.passes.runtime_guards.nan_watch import Suspects, nan_watch
from trtsub.passes.runtime_guards.overflow_sum import with_overflow_sum
from trtsub.passes.runtime_guards.overflow_watch import Watch
from trtsub.passes.runtime_guards.request_values import INTEGERS, following_values
from trtsub.passes.runtime_guards.unsafe_counter import UnsafeCounter
from trtsub.passes.runtime_guards.watchlist import NanWatch
from trtsub.shapes.symbolic.shapes import SymbolicShapes
from trtsub.values import HUGE, NonFinite

_LARGE_OPERAND = 1 << 15
_INTERPOLATIONS = "DeformConv", "GridSample", "Resize", "RoiAlign", "Upsample"


@dataclass(frozen=True)
class Guards:
    """What the runtime looks at, to know that an engine's answer to a request can be used."""

    # The engine's last outputs, where it needs them.
    unsafe_count: str | None = None
    overflow_sum: str | None = None
    # For each input that is an index, or could overflow: the least and the greatest that it may be.
    index_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    # For some inputs of real numbers: what they must not hold.
    unsafe_reals: dict[str, NonFinite] = field(default_factory=dict)


@dataclass(frozen=True)
class RuntimeGuards:
    model: Graph
    rules: Rules
    # A decoder's keys and values need no watch: the residual stream takes a NaN to the logits.
    caches: Collection[str]
    _weights: WeightFacts = field(default_factory=WeightFacts, init=False)

    def added_to(
        self,
        part: Graph,
        sizes: SymbolicShapes,
        indices: IndexChecks,
        watch: Watch,
        from_the_host: Collection[str],
    ) -> tuple[Graph, Guards]:
        """`sizes` knows the inputs. `from_the_host` are a decoder's, which need no watch."""
        counter = UnsafeCounter(part.overlay(), "unsafe")
        bounds = self.rules.integer_bounds
        large = self._possibly_large(part) if bounds else set()
        nans = self._nans_to_watch(part, sizes, watch, from_the_host)
        reals, on_host = nans.tensors, dict[str, NonFinite]()
        for name in filter(reals.__contains__, part.inputs):
            limit = int(nans.limits.get(name, HUGE))
            if limit >= HUGE and self._needs_only_a_host_test(name, reals[name]):
                on_host[name] = reals.pop(name)
            elif self.rules.has_inputs_on_the_host:
                nans.ranges[name] = -limit, limit
                del reals[name]
        for name, (least, most) in nans.ranges.items():
            indices.add_range(name, least, most)

        def check(graph: Graph) -> None:
            for node in graph.nodes:
                converted = indices.after.get(node, ())
                if node.bodies:
                    if self.rules.loops_need_an_iteration and _stacks_iterations(node):
                        counter.check_first_iteration(node)
                    node = counter.through_bodies(node, lambda body: check(graph.body(body)))
                elif node in indices.before:
                    node = counter.checking_indices(indices.before[node])
                elif self._has_a_bound(node) and not large.isdisjoint(node.writes):
                    counter.check_magnitude(node, bounds[node.op])
                counter.patch.nodes.append(node)
                check_reals(node.writes)
                counter.check_indices(converted)
            results = (name for node in graph.nodes for name in node.writes)
            for mask in dict.fromkeys(nans.masks[name] for name in results if name in nans.masks):
                counter.check_mask(mask)

        def check_reals(names: Iterable[str]) -> None:
            for name in filter(reals.__contains__, names):
                counter.check_real(name, reals[name], nans.limits.get(name, HUGE))

        check_reals(part.inputs)
        check(part)
        counting, unsafe_count = counter.finished()
        graph, overflow_sum = with_overflow_sum(counting, watch)
        return graph, Guards(unsafe_count, overflow_sum, indices.ranges, on_host)

    def _nans_to_watch(
        self, part: Graph, sizes: SymbolicShapes, watch: Watch, spared: Collection[str]
    ) -> NanWatch:
        suspects = self._not_only_of_shapes.difference(self.caches, spared)
        inputs = [name for name in part.inputs if name in suspects]
        # A rewritten mask may put a NaN into other rows than the original does. That is harmless
        # only where any NaN in an output counts as an overflow.
        keeps = self._keeps_nan.union(self.rules.passes_nan_on if watch.tensors else ())
        if any(map(rounds_activations, walk(part.nodes))):
            # Beside a quantizer, a backend may put a clamp after any node.
            keeps = frozenset()
        losses = self._losses_in(part, keeps)
        later = self._losses_after_a_cut
        passed_on = [name for name in part.outputs if later and later.anywhere[name]]
        fixed_masks = FixedMasks(part, sizes, spared)
        found = nan_watch(Suspects(part, inputs, losses, passed_on, fixed_masks, self._weights))
        # What is watched for an overflow sends a NaN to the fallback already.
        return replace(
            found,
            tensors={name: e for name, e in found.tensors.items() if name not in watch.covered},
            masks={name: mask for name, mask in found.masks.items() if name not in watch.covered},
        )

    def _losses_in(self, part: Graph, keeps_nan: Collection[str]) -> Losses:
        """With those after a cut, so that the outputs are safe for the next engines too."""
        losses = Losses(keeps_nan)
        if later := self._losses_after_a_cut:
            for name in part.outputs:
                losses.note(name, later.anywhere[name], later.before_any_where[name])
        # An op may be spelled out by now, so only the model tells what is a mask or interpolated.
        model = self._losses_in_the_model
        for name in (name for node in walk(part.nodes) for name in node.reads):
            if NonFinite.PLUS_INFINITY in model.anywhere[name] or name in self._interpolated:
                losses.note(name, model.anywhere[name], model.before_any_where[name])
        losses.follow_back(part)
        return losses

    def _needs_only_a_host_test(self, name: str, kinds: NonFinite) -> bool:
        """Whether the runtime's test of an array on the host is enough for this input.

        That is so if it is never on a device, or only when an engine that watched for it made it.
        """
        if (later := self._losses_after_a_cut) is None:
            return True
        return name in self._made_by_segments and kinds in later.before_any_where[name]

    @property
    def _keeps_nan(self) -> frozenset[str]:
        return KEEP_NAN.union(self.rules.keeps_nan)

    @cached_property
    def _interpolated(self) -> set[str]:
        """A weight of 0 spreads a NaN too, so each form of these ops gives it to other pixels."""
        return {node.inputs[0] for node in walk(self.model.nodes) if node.op in _INTERPOLATIONS}

    @cached_property
    def _made_by_segments(self) -> set[str]:
        return {name for node in walk(self.model.nodes) if not node.bodies for name in node.writes}

    @property
    def _losses_after_a_cut(self) -> Losses | None:
        return None if self.rules.has_inputs_on_the_host else self._losses_in_the_model

    @cached_property
    def _losses_in_the_model(self) -> Losses:
        losses = Losses(self._keeps_nan)
        losses.follow_back(self.model)
        return losses

    @cached_property
    def _not_only_of_shapes(self) -> set[str]:
        """The model's tensors that depend on the values of a request in any way."""
        given = set(self.model.inputs)
        for node in walk(self.model.nodes):
            if node.op not in READS_SHAPE_ONLY and not given.isdisjoint(node.reads):
                given.update(node.writes, *(body.inputs for body in node.bodies.values()))
        return given

    def _has_a_bound(self, node: Node) -> bool:
        # The nodes that replace a division stay within the magnitude of its operands.
        is_division = not self._divisions.isdisjoint(node.origins)
        return node.qualified_op in self.rules.integer_bounds and not is_division

    @cached_property
    def _divisions(self) -> set[str]:
        return {node.name for node in walk(self.model.nodes) if node.op in ("Div", "Mod")}

    def _possibly_large(self, part: Graph) -> set[str]:
        """The integers whose magnitude depends on the inputs' values, or on a large constant."""
        by_value = set(part.inputs)
        for node in walk(part.nodes):
            numbers = (n for n in node.reads if part.tensor(n).dtype != "bool")
            if not by_value.isdisjoint(numbers) or _has_a_large_operand(node, part):
                by_value.update(following_values(node))
        return {name for name in by_value if part.tensor(name).dtype in INTEGERS}


def _has_a_large_operand(node: Node, graph: Graph) -> bool:
    """A size times a large constant can outgrow 32 bits, although no input's value does."""
    names = node.inputs if node.op in ("Add", "Mul", "Sub") else ()
    values = (graph.tensor(name).value for name in names if graph.tensor(name).dtype == "int64")
    return any(each is not None and (np.abs(each) >= _LARGE_OPERAND).any() for each in values)


def _stacks_iterations(node: Node) -> bool:
    return node.op == "Loop" and len(node.outputs) > len(node.inputs[2:])
