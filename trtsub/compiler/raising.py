"""The accuracy guard's search: finds few layers to raise, so that the error is within tolerance."""

import bisect
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial

from trtsub.compiler.accuracy import AccuracyEvaluator, worst_multiples
from trtsub.compiler.candidate import Candidate
from trtsub.graph.index import Graph
from trtsub.partition.segments import Segment
from trtsub.precision.overrides import Overrides
from trtsub.tuning.attention import attention_products

# A model that misses its tolerance on made-up requests is sensitive, and real requests will find
# other weak spots in it. So its error is brought down to this share of the tolerance.
_AIM_ON_MADE_UP = 0.5
# Layers are ranked on the requests with the largest errors, because each takes a run of its own.
_RANKING_REQUESTS = 2
# An overflow makes the error infinite, which could not be ranked.
_HOPELESS = 1e6
# How often a raised layer is lowered again, to see whether it is needed. Each is a full check.
_MOST_SECOND_THOUGHTS = 8
# How often a group of layers is halved, to rank them. Each takes two simulated runs.
_MOST_SPLITS = 16
_Layers = frozenset[str]
_log = logging.getLogger("trtsub")


class Unreachable(Exception):
    """With no node in a lower precision, the error is still this multiple of the tolerance."""

    def __init__(self, multiple: float) -> None:
        self.multiple = multiple


def layers_to_raise(
    candidate: Candidate, evaluator: AccuracyEvaluator, counts_inconclusive: bool
) -> Overrides:
    """It follows only the requests that are too far off. The next round checks them all again."""
    passes, decisions, engines = candidate.passes, candidate.decisions, candidate.program.engines
    errors = worst_multiples(evaluator.errors(), counts_inconclusive)
    aim = 1 if candidate.prepared.samples else _AIM_ON_MADE_UP
    followed = [n for n in sorted(range(len(errors)), key=lambda n: -errors[n]) if errors[n] > aim]

    @cache
    def worst(raised: _Layers, unquantized: _Layers, in_8_bits: _Layers = frozenset()) -> float:
        if not (count := len(raised | unquantized | in_8_bits)):
            return max(errors)
        _log.info("Checking the accuracy, with %d nodes raised", count)
        more = Overrides(raised=raised, unquantized=unquantized, in_8_bits=in_8_bits)
        graph_of = partial(passes.graph, overrides=decisions | more)
        return max(worst_multiples(evaluator.errors_with(graph_of, followed), counts_inconclusive))

    def ranked(
        layers: Sequence[str], lower_only: Callable[[Collection[str], Segment], Graph]
    ) -> dict[str, float]:
        _log.info("Ranking %d layers by the error that they cause", len(layers))

        def caused_by(group: Sequence[str]) -> float:
            graph_of = partial(lower_only, frozenset(group))
            found = evaluator.rough_errors_with(graph_of, followed[:_RANKING_REQUESTS])
            return sum(min(error, _HOPELESS) ** 2 for error in found)

        return shares_of_the_error(layers, caused_by)

    narrow = [name for each in engines for name in passes.casting.layers(each, decisions)]
    quantized = [name for each in engines for name in passes.quantizing.layers(each, decisions)]
    raised = unquantized = frozenset[str]()
    all_quantized = frozenset(quantized)
    # 16 bits must meet the tolerance first. What is left of it goes to the 8-bit layers.
    if worst(raised, all_quantized) > 1:
        # Attention fuses only in 16 bits, so it is raised only if nothing else will do.
        fused = {name for each in engines for name in attention_products(each.converted)}
        if worst(frozenset(narrow) - fused, all_quantized) <= 1:
            narrow = [name for name in narrow if name not in fused]
        elif fused:
            # A margin is not worth the fused attention that it would cost.
            aim = 1
        if (least := worst(frozenset(narrow), all_quantized)) > 1:
            raise Unreachable(least)
        caused, aim = ranked(narrow, passes.casting.apply_only_to), max(aim, least)
        raised = fewest_to_raise(caused, lambda some: worst(some, all_quantized) <= aim)
    # Then 8 bits must meet it, and what is left goes to the weights in 4 bits.
    narrowest = [name for each in engines for name in passes.quantizing.in_4_bits(each, decisions)]
    in_8_bits, all_in_8 = frozenset[str](), frozenset(narrowest)
    if worst(raised, unquantized, all_in_8) > 1:
        lower_only = partial(
            passes.quantizing.apply_only_to, in_8_bits=all_in_8 | decisions.in_8_bits
        )
        caused = ranked([n for n in quantized if n not in raised], lower_only)
        aim = max(aim, worst(raised, all_quantized))
        unquantized = fewest_to_raise(caused, lambda some: worst(raised, some, all_in_8) <= aim)
    left = [name for name in narrowest if name not in raised | unquantized]
    if left and worst(raised, unquantized, in_8_bits) > 1:
        caused = ranked(left, passes.quantizing.apply_only_to)
        aim = max(aim, worst(raised, unquantized, all_in_8))
        in_8_bits = fewest_to_raise(caused, lambda some: worst(raised, unquantized, some) <= aim)
    return Overrides(raised=raised, unquantized=unquantized, in_8_bits=in_8_bits)


def fewest_to_raise(
    caused: Mapping[str, float], is_enough: Callable[[frozenset[str]], bool]
) -> frozenset[str]:
    """`caused` is the error that each node causes alone. Raising all of them is enough."""
    ranked = sorted(caused, key=lambda name: -caused[name])
    count = 1 + bisect.bisect(
        range(1, len(ranked)), False, key=lambda n: is_enough(frozenset(ranked[:n]))
    )
    raised = frozenset(ranked[:count])
    # The last node tipped the balance. It may have made some before it unnecessary.
    for name in ranked[: count - 1][::-1][:_MOST_SECOND_THOUGHTS]:
        if is_enough(raised - {name}):
            raised -= {name}
    return raised


def shares_of_the_error(
    layers: Sequence[str], caused_by: Callable[[Sequence[str]], float]
) -> dict[str, float]:
    """The squared error that each layer causes. Those of a group that was not split share its own.

    A run for each layer would take minutes on a large model. So the group with the largest error
    is halved, again and again, which finds the few layers that cause most of it.
    """
    groups = [(math.inf, layers)]
    for _ in range(_MOST_SPLITS):
        splittable = [each for each in groups if len(each[1]) > 1]
        if not splittable:
            break
        worst = max(splittable, key=lambda each: each[0])
        groups.remove(worst)
        middle = len(worst[1]) // 2
        groups += [(caused_by(half), half) for half in (worst[1][:middle], worst[1][middle:])]
    return {name: error / len(group) for error, group in groups for name in group}
