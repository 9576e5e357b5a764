"""Finds what made an engine fail, and turns that into a refusal, a split or an override."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from trtsub.backends.failures import FailureKind
from trtsub.compiler.build.builder import Failure
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.judges.bisect_passes import retreat
from trtsub.decoder.fuse_attention import attention_by_lengths
from trtsub.ir.index import Graph, Node, walk
from trtsub.partition.refusals import Refusal, Split, group_key, signature
from trtsub.partition.segments import Segment
from trtsub.partition.units import Unit
from trtsub.precision.overrides import Overrides

# Tries some of an engine's nodes, with a function that makes their graph. None means they pass.
Attempt = Callable[[Segment, Callable[[], Graph]], Failure | None]
_RESPELL = "a converter could spell it another way"
_log = logging.getLogger("trtsub")


@dataclass(frozen=True)
class Recovery:
    candidate: Candidate
    failure: Failure
    attempt: Attempt
    # For the search among rewrites and precisions, which may take two attempts for each node.
    most_attempts: float = math.inf

    def decisions(self, segment: Segment) -> Decisions:
        """Finds why the engine failed, and decides enough that the next round makes another."""
        if found := self._with_masks(segment):
            return found
        if failure := self._fails_in_both_precisions(segment):
            return self._blame(segment, failure)
        # A rewrite or a lower precision never costs a node its place in the engine.
        attempt = partial(self._lowered, segment)
        return Decisions.overriding(retreat(segment, self.candidate, attempt, self.most_attempts))

    @property
    def _backend(self) -> str:
        return self.candidate.builder.backend.name

    def _with_masks(self, segment: Segment) -> Decisions:
        """Attention by lengths is the first suspect, since TensorRT is known to get it wrong."""
        candidate, name = self.candidate, attention_by_lengths.__name__
        if attention_by_lengths not in candidate.passes.rewrites(segment, candidate.decisions):
            return Decisions()
        masked = Decisions(undone={(name, segment.units[0].node.name): self.failure.message})
        return Decisions() if self._lowered(segment, masked) else masked

    def _lowered(self, part: Segment, more: Overrides) -> Failure | None:
        overrides = self.candidate.decisions | more
        return self.attempt(part, partial(self.candidate.passes.graph, part, overrides))

    def _fails_in_both_precisions(self, part: Segment) -> Failure | None:
        """None if it passes either as exported or lowered, since some targets take only one."""
        plain = self.attempt(part, lambda: part.converted)
        return plain if plain and self._lowered(part, Overrides()) else None

    def _blame(self, segment: Segment, failure: Failure) -> Decisions:
        if found := self._alone(segment, _units_named(segment, failure)):
            return found
        units = segment.units
        _log.info("Looking for the cause among %d nodes: %s", len(units), failure.message[:120])
        culprit = self._longest_prefix(segment, _mentioned(units, failure.message))
        unit, earlier = units[culprit], units[:culprit]
        if found := self._alone(segment, [unit]):
            kind, later = signature(unit.node, segment.graph), units[culprit + 1 :]
            same_op = (each for each in later if each.node.op == unit.node.op)
            alike = [each for each in same_op if signature(each.node, segment.graph) == kind]
            return found | self._alone(segment, alike)
        cause = (self._fails_in_both_precisions(segment.part([*earlier, unit])) or failure).message
        if not earlier:
            refusal = Refusal("builder", f"{self._backend} fails on it now and then: {cause}")
            return Decisions(demoted={unit.node.name: refusal})
        # The node is parted from its producers. If that is not enough, the next round parts it
        # from the other earlier nodes.
        producers = [each for each in earlier if not set(unit.reads).isdisjoint(each.node.writes)]
        after, among = (
            frozenset(e.node.name for e in some) for some in (producers or earlier, earlier)
        )
        cause = f"{self._backend} fails on the nodes together: {cause}"
        return Decisions(splits=frozenset({Split(unit.node.name, after, among, cause)}))

    def _alone(self, segment: Segment, units: Sequence[Unit]) -> Decisions:
        """A refusal for each of the units that fails by itself."""
        alike, groups, wrong = {}, {}, {}
        for unit in units:
            alone = segment.part([unit])
            if not (failure := self._fails_in_both_precisions(alone)):
                continue
            for each in unit.mark.converters:
                is_suspect = failure.kind == FailureKind.WRONG and not each.is_built_in
                if is_suspect or failure.kind == FailureKind.WRONG_ONNX:
                    wrong[type(each).__name__, unit.node.name] = failure.message
            nodes = [node for member in alone.members for node in member.mark.nodes]
            if node := _named(nodes, failure):
                refusal = self._refusal(failure, failure.refused_nodes[node.name])
                alike[signature(node, segment.graph)] = refusal
            else:
                groups[group_key(unit.mark.nodes)] = self._refusal(failure, failure.message)
        return Decisions(refused_alike=alike, refused_groups=groups, wrong_conversions=wrong)

    def _refusal(self, failure: Failure, why: str) -> Refusal:
        if failure.kind == FailureKind.WRONG:
            return Refusal("wrong", f"{self._backend} gets it wrong: {why}")
        if failure.kind == FailureKind.WRONG_ONNX:
            return Refusal("wrong", f"trtsub's rewritten ONNX gets it wrong: {why}")
        if failure.kind == FailureKind.OUT_OF_MEMORY:
            text = f"it does not fit into the GPU's memory, even when that is idle: {why}"
            return Refusal("limit", text, "smaller ranges or a lower precision need less")
        if failure.kind == FailureKind.NO_RANGE:
            # That is trtsub's own complaint, and names its own remedy.
            return Refusal("limit", why)
        if failure.was_parsed:
            return Refusal("builder", f"the {self._backend} builder fails on it: {why}", _RESPELL)
        return Refusal("parser", f"the {self._backend} parser refuses it: {why}", _RESPELL)

    def _longest_prefix(self, segment: Segment, hint: int | None) -> int:
        """How many of the failing segment's units pass. Each try is a build: `hint` goes first."""
        passing, failing = 0, len(segment.units)
        guesses = [] if hint is None else [hint + step for step in (1, 0, 4, 16)]
        while failing - passing > 1:
            count = next((n for n in guesses if passing < n < failing), (passing + failing) // 2)
            if self._fails_in_both_precisions(segment.part(segment.units[:count])):
                failing = count
            else:
                passing = count
        return passing


def _units_named(segment: Segment, failure: Failure) -> list[Unit]:
    """The units that hold a node that the parser refused, or have one among their followers."""
    holds: set[Unit] = set()
    for unit in segment.members if failure.refused_nodes else ():
        is_named = any(node.name in failure.refused_nodes for node in walk(unit.mark.nodes))
        if is_named or not holds.isdisjoint(unit.followers):
            holds.add(unit)
    return [unit for unit in segment.units if unit in holds]


def _mentioned(units: Sequence[Unit], message: str) -> int | None:
    """The position of the last unit whose result the builder's message names."""
    words = set(re.split(r"[\s,;()\[\]{}]+", message))
    named = [n for n, unit in enumerate(units) if not words.isdisjoint(unit.node.writes)]
    return max(named, default=None)


def _named(nodes: Sequence[Node], failure: Failure) -> Node | None:
    # A node in a body may be refused only for being there, so control flow is learned whole.
    by_name = {node.name: node for node in nodes if not node.bodies}
    return next((by_name[name] for name in failure.refused_nodes if name in by_name), None)
