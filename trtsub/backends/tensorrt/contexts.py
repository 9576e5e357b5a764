"""The execution contexts of one engine in one lane, and the CUDA graphs that they hold.

A graph is valid only while its context does not change. So a request that comes a second time gets
a context of its own, up to a limit, and all others share one for each profile.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from trtsub.backends.cuda.device import CudaGraph
from trtsub.backends.cuda.stream import Stream
from trtsub.backends.tensorrt.engine import Engine
from trtsub.errors import EngineError

_MOST_GRAPHS = 4
_REMEMBERED = 64
# A graph gives way only after this many launches without it, so that many shapes cause no churn.
_STALE = 256


@dataclass(eq=False)
class ExecutionContext:
    handle: Any
    profile: int
    # What it is set up for, and the lane's count of waits when it was last enqueued.
    key: Hashable = None
    started_at: int = 0
    used_at: int = 0
    # Each output's shape and address. None if the shape depends on the data.
    outputs: dict[str, tuple[tuple[int, ...], int] | None] = field(default_factory=dict)
    graph: CudaGraph | None = None

    def reset(self) -> None:
        graph, self.graph, self.key = self.graph, None, None
        if graph is not None:
            graph.destroy()


class Contexts:
    def __init__(self, engine: Engine, stream: Stream, may_capture: bool) -> None:
        self._engine, self._stream, self.may_capture = engine, stream, may_capture
        self._shared: dict[int, ExecutionContext] = {}
        self._own: dict[Hashable, ExecutionContext] = {}
        self._unused: list[ExecutionContext] = []
        self._seen: dict[Hashable, None] = {}
        self._launches = 0
        # Making one can take seconds, so it is done before the first request.
        for profile in range(engine.profiles):
            self._shared[profile] = self._new(profile)

    def for_request(self, key: Hashable, profile: int) -> ExecutionContext:
        self._launches += 1
        context = self._own.get(key)
        if context is None:
            context = self._shared_for(profile)
            # A context for each graph would otherwise cost a copy of the weights.
            self.may_capture &= self._engine.shares_profiles
            if self.may_capture and self._has_come_before(key) and self._frees_a_slot():
                self._own[key] = self._shared.pop(profile)
        context.used_at = self._launches
        return context

    def is_reserved(self, context: ExecutionContext) -> bool:
        return self._own.get(context.key) is context

    def reset(self) -> None:
        """Destroys the contexts, after memory that they are bound to has moved."""
        self._unused += self._own.values()
        self._own = {}
        for context in (*self._shared.values(), *self._unused):
            context.reset()

    def close(self) -> None:
        try:
            self.reset()
        finally:
            self._shared, self._unused = {}, []

    def _has_come_before(self, key: Hashable) -> bool:
        if key in self._seen:
            return True
        self._seen[key] = None
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        return False

    def _frees_a_slot(self) -> bool:
        if len(self._own) >= _MOST_GRAPHS:
            key, oldest = min(self._own.items(), key=lambda each: each[1].used_at)
            if self._launches - oldest.used_at < _STALE:
                return False
            self._unused.append(self._own.pop(key))
            oldest.reset()
        return True

    def _shared_for(self, profile: int) -> ExecutionContext:
        if profile not in self._shared:
            try:
                self._shared[profile] = self._unused_for(profile) or self._new(profile)
            except EngineError:
                # There is no memory for another, and serving matters more than graphs do.
                self.may_capture = False
                self._stream.wait()
                self.reset()
                self._shared[profile] = self._unused_for(profile) or self._new(profile)
        return self._shared[profile]

    def _unused_for(self, profile: int) -> ExecutionContext | None:
        found = next((each for each in self._unused if each.profile == profile), None)
        self._unused = [each for each in self._unused if each is not found]
        return found

    def _new(self, profile: int) -> ExecutionContext:
        return ExecutionContext(self._engine.create_context(profile, self._stream.handle), profile)
