"""The accuracy guard's search: finds the cheapest layers to raise, to meet the tolerance."""

import bisect
import itertools
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from trtsub.checks.compare.output_errors import worst_multiples
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.judges.accuracy import AccuracyEvaluator
from trtsub.ir.index import Graph
from trtsub.partition.segments import Segment
from trtsub.precision.overrides import Overrides

# A model that misses its tolerance on made-up requests is sensitive, and real requests will find
# other weak spots in it. So its error is brought down towards this share of the tolerance.
_AIM_ON_MADE_UP = 0.5
# That margin may make the raised layers cost this many times what meeting the tolerance does.
_MOST_FOR_A_MARGIN = 1.5
# If one cheap layer meets the tolerance, that budget is too small for a second layer. So the raised
# layers may always cost this share of what raising every layer would.
_ALWAYS_FOR_A_MARGIN = 0.05
# Layers are ranked on the requests with the largest errors, because each takes a run of its own.
_RANKING_REQUESTS = 2
# An overflow makes the error infinite, which could not be ranked.
_LARGEST_RANKED_ERROR = 1e6
# How often a raised layer is lowered again, to see whether it is needed. Each is a full check.
_MOST_LOWERED_AGAIN = 8
# How often a group of layers is halved, to rank them. Each takes two simulated runs.
_MOST_SPLITS = 16
# Sums in fp32 slow some cards, so they must leave no more than this share of the error.
_WORTH_FP32_SUMS = 0.9
_Layers = frozenset[str]
# What is raised together: one layer, or both products of an attention.
LayerGroup = tuple[str, ...]
_log = logging.getLogger("trtsub")


class Unreachable(Exception):
    """With no node in a lower precision, the error is still this multiple of the tolerance."""

    def __init__(self, multiple: float) -> None:
        self.multiple = multiple


def layers_to_raise(candidate: Candidate, counts_inconclusive: bool) -> Overrides:
    """It follows only the requests that are too far off. The next round checks them all again."""
    lowering, decisions, engines = (
        candidate.lowering,
        candidate.decisions,
        candidate.program.engines,
    )
    search, quantizing = _Search(candidate, counts_inconclusive), lowering.quantizing
    narrow = [name for each in engines for name in lowering.casting.layers(each, decisions)]
    quantized = [name for each in engines for name in quantizing.layers(each, decisions)]
    narrowest = [name for each in engines for name in quantizing.in_4_bits(each, decisions)]

    # 16 bits must meet the tolerance first. What is left of it goes to the 8-bit layers.
    found = Overrides(unquantized=frozenset(quantized))
    if search.worst(found) > 1:
        if search.needs_fp32_sums(found):
            return Overrides(has_fp32_sums=True)
        if (least := search.worst(replace(found, raised=frozenset(narrow)))) > 1:
            raise Unreachable(least)
        trial = partial(_with, found, "raised")
        found = trial(search.cheapest(narrow, trial, lowering.casting.apply_only_to, (16, 32)))
    # Then 8 bits must meet it, and what is left goes to the weights in 4 bits.
    found = Overrides(raised=found.raised, in_8_bits=frozenset(narrowest))
    if search.worst(found) > 1:
        lower_only = partial(
            quantizing.apply_only_to, in_8_bits=found.in_8_bits | decisions.in_8_bits
        )
        trial, left = partial(_with, found, "unquantized"), _without(quantized, found.raised)
        found = trial(search.cheapest(left, trial, lower_only, (8, lowering.casting.format.bits)))
    found = replace(found, in_8_bits=frozenset())
    if (left := _without(narrowest, found.raised | found.unquantized)) and search.worst(found) > 1:
        trial = partial(_with, found, "in_8_bits")
        found = trial(search.cheapest(left, trial, quantizing.apply_only_to, (4, 8)))
    return found


def _with(overrides: Overrides, field: str, layers: _Layers) -> Overrides:
    return replace(overrides, **{field: layers})  # type: ignore[arg-type]


def _without(layers: Sequence[str], others: _Layers) -> list[str]:
    return [name for name in layers if name not in others]


class _Search:
    def __init__(self, candidate: Candidate, counts_inconclusive: bool) -> None:
        self._candidate, self._counts_inconclusive = candidate, counts_inconclusive
        is_realistic = candidate.prepared.samples or AccuracyEvaluator(candidate).is_by_logits
        self._aim = 1 if is_realistic else _AIM_ON_MADE_UP
        self._evaluator = evaluator = AccuracyEvaluator(candidate, self._aim)
        errors = worst_multiples(evaluator.errors(), counts_inconclusive)
        by_error = sorted(range(len(errors)), key=lambda n: -errors[n])
        self._followed = [n for n in by_error if errors[n] > self._aim]
        self._tried = [(Overrides(), max(errors))]
        if not (log := candidate.search_log).trials:
            log.kernels = [each.kernels for each in candidate.built.values()]
            log.trials.append(evaluator.trade_off(candidate.decisions, evaluator.errors()))

    def worst(self, more: Overrides) -> float:
        """The largest error with these overrides, as a multiple of what is allowed."""
        if known := [error for overrides, error in self._tried if overrides == more]:
            return known[0]
        _log.info("Checking the accuracy, with %d nodes raised", len(more.widened))
        candidate, overrides = self._candidate, self._candidate.decisions | more
        graph_of = partial(candidate.passes.graph, overrides=overrides)
        errors = self._evaluator.errors_with(graph_of, self._followed)
        candidate.search_log.trials.append(self._evaluator.trade_off(overrides, errors))
        self._tried.append((more, max(worst_multiples(errors, self._counts_inconclusive))))
        return self._tried[-1][1]

    def needs_fp32_sums(self, overrides: Overrides) -> bool:
        """Only a plan that runs shows what it sums in. The simulation always sums in fp32."""
        candidate = self._candidate
        is_open = candidate.lowering.can_sum_in_fp32 and not candidate.decisions.has_fp32_sums
        if not (is_open and candidate.builder.runs_plans):
            return False
        error = self.worst(replace(overrides, has_fp32_sums=True))
        return error <= 1 or error < _WORTH_FP32_SUMS * self.worst(overrides)

    def cheapest(
        self,
        layers: Sequence[str],
        trial: Callable[[_Layers], Overrides],
        lower_only: Callable[[Collection[str], Segment], Graph],
        bits: tuple[int, int],
    ) -> _Layers:
        """The layers to raise from the first number of bits to the second."""
        costs, evaluator = self._evaluator.costs, self._evaluator
        units = list(dict.fromkeys(costs.attentions.get(name, (name,)) for name in layers))
        _log.info("Ranking %d layers by the error that they cause", len(layers))

        def caused_by(group: Sequence[LayerGroup]) -> float:
            graph_of = partial(lower_only, _names(group))
            found = evaluator.rough_errors_with(graph_of, self._followed[:_RANKING_REQUESTS])
            return sum(min(error, _LARGEST_RANKED_ERROR) ** 2 for error in found)

        seconds = {unit: costs.of_raising(unit, *bits).seconds for unit in units}
        caused = shares_of_the_error(units, caused_by)
        return _names(
            cheapest_to_raise(caused, seconds, lambda e: self.worst(trial(_names(e))), self._aim)
        )


def _names(units: Collection[LayerGroup]) -> _Layers:
    return frozenset(name for unit in units for name in unit)


def cheapest_to_raise(
    caused: Mapping[LayerGroup, float],
    seconds: Mapping[LayerGroup, float],
    error_with: Callable[[Collection[LayerGroup]], float],
    aim: float,
) -> list[LayerGroup]:
    """`caused` is the error that each unit causes alone. `error_with` gives the error with some
    units raised, as a multiple of what is allowed, and is at most 1 for all of them.
    """
    ranked = sorted(caused, key=lambda unit: -caused[unit] / seconds[unit])

    def fewest(limit: float, least: int, most: int) -> int:
        counts = range(least, most)
        return least + bisect.bisect(counts, False, key=lambda n: error_with(ranked[:n]) <= limit)

    count, limit = fewest(1, 1, len(ranked)), 1.0
    totals = list(itertools.accumulate(seconds[unit] for unit in ranked))
    budget = max(_MOST_FOR_A_MARGIN * totals[count - 1], _ALWAYS_FOR_A_MARGIN * totals[-1])
    affordable = bisect.bisect(totals, budget)
    if aim < 1:
        best = min(count, affordable, key=lambda n: error_with(ranked[:n]))
        limit = max(aim, error_with(ranked[:best]))
        count = fewest(limit, count, best)
    *earlier, last = raised = ranked[:count]
    # The last one tipped the balance. It may have made some before it unnecessary: most likely
    # those that cause less error than it does. Of those, the costly ones are tried first.
    earlier.sort(key=lambda unit: (caused[unit] > caused[last], -seconds[unit], caused[unit]))
    for unit in earlier[:_MOST_LOWERED_AGAIN]:
        if error_with(rest := [each for each in raised if each != unit]) <= limit:
            raised = rest
    return raised


def shares_of_the_error(
    units: Sequence[LayerGroup], caused_by: Callable[[Sequence[LayerGroup]], float]
) -> dict[LayerGroup, float]:
    """The squared error that each unit causes. Those of a group that was not split share its own.

    A run for each layer would take minutes on a large model. So the group with the largest error
    is halved, again and again, which finds the few layers that cause most of it. Attention starts
    in a group of its own, so that it is never raised for the error of a layer beside it.
    """
    kinds = [[unit for unit in units if len(unit) == size] for size in (1, 2)]
    groups = [(caused_by(each) if all(kinds) else math.inf, each) for each in kinds if each]
    for _ in range(_MOST_SPLITS):
        splittable = [each for each in groups if len(each[1]) > 1]
        if not splittable:
            break
        worst = max(splittable, key=lambda each: each[0])
        groups.remove(worst)
        middle = len(worst[1]) // 2
        groups += [(caused_by(half), half) for half in (worst[1][:middle], worst[1][middle:])]
    return {unit: error / len(group) for error, group in groups for unit in group}
