"""Turns a bundle's manifest into instructions."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from trtsub.backends.cpu import Cpu, complaint
from trtsub.backends.runtime_protocol import Wiring
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import ProgramEntry, SegmentEntry
from trtsub.bundle.reading import Bundle
from trtsub.errors import BundleError
from trtsub.runtime.fallbacks import Fallbacks
from trtsub.runtime.program.control_flow import (
    ControlFlowInstruction,
    read_on_host,
    state_on_device,
)
from trtsub.runtime.program.instructions import CpuInstruction, EngineInstruction
from trtsub.runtime.program.schedule import Instruction, Schedule
from trtsub.runtime.sequence.kv_cache import CachedEngineInstruction

# Each session of ONNX Runtime has a pool of its own, so only the heaviest segments get threads.
_MOST_POOLS = 8
_LIGHT_FLOPS = 10_000


class Assembly:
    """Opens the CPU segments. The others start without their engines, and open no fallback."""

    def __init__(self, bundle: Bundle | Draft, cpu: Cpu, fallbacks: Fallbacks) -> None:
        entry = bundle.manifest.program
        self.bundle, self._fallbacks = bundle, fallbacks
        self._cpu = replace(cpu, spin=cpu.spin and len(list(entry.walk())) == 1)
        self._pooled = _worth_a_pool(entry)
        self.slots: dict[str, int] = {}
        self.instructions: dict[str, Instruction] = {}
        self.engine_instructions: list[EngineInstruction] = []
        # What opens only when it is first needed.
        self.standby: list[CpuInstruction] = []
        self.schedule = self._schedule(entry, ())

    def _schedule(self, entry: ProgramEntry, for_host: Iterable[str]) -> Schedule:
        for name in (*entry.inputs, *(n for segment in entry.segments for n in segment.outputs)):
            self.slots.setdefault(name, len(self.slots))
        host = {*for_host, *(name for each in entry.segments for name in read_on_host(each))}
        kept = {*entry.outputs}
        instructions = [self._instruction(segment, host, kept) for segment in entry.segments]
        self.instructions.update(
            {instruction.segment.name: instruction for instruction in instructions}
        )
        return Schedule(entry, instructions, self.slots)

    def _instruction(self, segment: SegmentEntry, host: set[str], kept: set[str]) -> Instruction:
        settings = self._cpu if segment.name in self._pooled else replace(self._cpu, threads=1)
        file = str(segment.original or segment.source)
        cpu = CpuInstruction(
            segment, self.slots, partial(_open, self.bundle, settings, segment.name, file)
        )
        if segment.control_flow:
            self.standby.append(cpu)
            state = state_on_device(segment)
            bodies = {
                key: self._schedule(
                    body, (o for n, o in enumerate(body.outputs, -1) if n not in state)
                )
                for key, body in segment.bodies.items()
            }
            return ControlFlowInstruction(cpu, bodies, self.slots)
        if segment.engine is None:
            cpu.open()
            return cpu
        self.standby.append(cpu)
        tensors = self.bundle.manifest.tensors
        checks = segment.engine.unsafe_count, segment.engine.overflow_sum
        extra = dict.fromkeys(filter(None, checks), "float32")
        cache = segment.engine.cache
        caches, held = (cache.caches, tuple(cache.held)) if cache else ({}, ())
        sent = segment.engine.shapes.keys() - {*caches.values(), *held}
        wiring = Wiring(
            inputs=tuple(name for name in (cache or segment).inputs if name in sent),
            outputs={n: tensors[n].dtype for n in segment.outputs if n not in caches} | extra,
            for_host=frozenset(host.intersection(segment.outputs)).union(extra),
            for_caller=frozenset(kept.intersection(segment.outputs)),
            caches=caches,
            held=held,
            capacity=cache.room if cache else 0,
        )
        common = segment, self.slots, wiring, cpu, self._fallbacks
        if cache is None:
            self.engine_instructions.append(EngineInstruction(*common))
        else:
            # The engine also reads what the host's model makes.
            for name in wiring.inputs:
                self.slots.setdefault(name, len(self.slots))
            light = replace(self._cpu, threads=1)
            open_host = partial(_open, self.bundle, light, segment.name, str(segment.host))
            self.engine_instructions.append(
                CachedEngineInstruction(*common, self.bundle.manifest, open_host)
            )
        return self.engine_instructions[-1]


def _worth_a_pool(entry: ProgramEntry) -> set[str]:
    """Fallbacks are counted apart, since they open only when they are needed."""
    names = set[str]()
    for kind in "cpu", "engine":
        work = {s.name: sum(n.flops for n in s.nodes) for s in entry.walk() if s.kind == kind}
        if len(work) > _MOST_POOLS:
            heaviest = sorted(work, key=work.__getitem__)[-_MOST_POOLS:]
            work = {name: work[name] for name in heaviest if work[name] > _LIGHT_FLOPS}
        names.update(work)
    return names


def _open(bundle: Bundle | Draft, cpu: Cpu, segment: str, file: str) -> Any:
    """This is a function and no method, so that no reference cycle keeps the engines alive."""
    bundle.check_unchanged()
    model = bundle.read(file)
    try:
        return cpu.open(model, bundle.weights)
    except Exception as error:
        raise BundleError(
            f"ONNX Runtime cannot open {segment} of '{bundle.path}': "
            f"{complaint(error)} If the model has custom ops, name their op_libraries."
        ) from error
    finally:
        bundle.release_pages()
