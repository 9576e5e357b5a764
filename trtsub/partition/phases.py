"""Gives each unit a phase. Even phases run on the CPU, and each odd one is an engine."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from trtsub.partition.units import Unit

# The phase of the feed and of the fetch.
_OUTSIDE = -2
# For a node's name, the nodes that must be in an earlier engine.
Splits = Mapping[str, Collection[str]]


def earliest_phases(
    units: Sequence[Unit],
    splits: Splits,
    in_file_order: bool,
    cannot_enter: Callable[[str], str | None],
) -> tuple[dict[Unit, int], dict[str, str]]:
    """The earliest phase for each unit, which gives the fewest engines.

    Also returns the nodes that would need a tensor that cannot enter their engine, and why.
    """
    phases: dict[Unit, int] = {}
    written_in: dict[str, int] = {}
    engine_of: dict[str, int] = {}
    blocked = {}
    previous = 0
    for unit in units:
        ready = max((written_in.get(name, 0) for name in unit.reads), default=0)
        ready = max(ready, previous) if in_file_order else ready
        phase = ready + ready % 2
        if unit.in_engine:
            after = (engine_of.get(name, -1) + 2 for name in splits.get(unit.node.name, ()))
            engine = max([ready | 1, *after])
            entering = (name for name in unit.reads if written_in.get(name) != engine)
            if reason := next(filter(None, map(cannot_enter, entering)), None):
                blocked[unit.node.name] = reason
            else:
                phase = engine_of[unit.node.name] = engine
        phases[unit] = previous = phase
        written_in.update(dict.fromkeys(unit.node.writes, phase))
    return phases, blocked


def use_slack(
    phases: dict[Unit, int],
    outputs: Collection[str],
    splits: Splits,
    crossing_bytes: Callable[[str], float],
) -> None:
    """Moves each engine unit to its readers' engine, unless more bytes would then cross."""
    written_in = {name: phase for unit, phase in phases.items() for name in unit.node.writes}
    read_in: dict[str, Counter[int]] = defaultdict(Counter)
    for unit, phase in phases.items():
        for name in unit.reads:
            read_in[name][phase] += 1
    engines = {phase for phase in phases.values() if phase % 2}
    must_precede: dict[str, int] = {}

    def crossing(unit: Unit) -> float:
        total = 0.0
        for name in (*unit.reads, *unit.node.writes):
            source = written_in.get(name, _OUTSIDE)
            targets = [*(+read_in[name]), *([_OUTSIDE] if name in outputs else [])]
            if cuts := sum(each != source and (each | source) % 2 for each in targets):
                total += cuts * crossing_bytes(name)
        return total

    def move(unit: Unit, phase: int) -> None:
        for name in unit.reads:
            read_in[name].subtract([phases[unit]])
            read_in[name][phase] += 1
        written_in.update(dict.fromkeys(unit.node.writes, phase))
        phases[unit] = phase

    for unit in reversed([unit for unit in phases if unit.in_engine] if len(engines) > 1 else []):
        name, start = unit.node.name, phases[unit]
        readers = [phase for each in unit.node.writes for phase in +read_in[each]]
        latest = min(min(readers, default=start), must_precede.get(name, len(phases) * 2))
        if latest > start and latest in engines:
            before = crossing(unit)
            move(unit, latest)
            if crossing(unit) > before:
                move(unit, start)
        for earlier in splits.get(name, ()):
            must_precede[earlier] = min(phases[unit] - 2, must_precede.get(earlier, phases[unit]))
