"""A builder in a process of its own, so that its crashes, hangs and CUDA errors stay there.

Every plan that a compile runs is run there too. A failure is returned only if it is the job's own.
Trouble with the machine is raised as a CompileError, so that no node is blamed for it.
"""

import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from trtsub.backends import hosted_builder
from trtsub.backends.cuda.device import RESTART
from trtsub.backends.failures import FailureKind, is_short_of_memory, kind_of
from trtsub.backends.protocol import Backend, BuildSettings, Identity, Job, Outcome
from trtsub.backends.spare_child import spare
from trtsub.backends.trivial_engine import run_trivial_engine, trivial_job
from trtsub.child import Child, Died, TimedOut
from trtsub.errors import CompileError, DeviceFullError, EngineError

_STARTUP_SECONDS = 120
# How long to wait before each further try, when the device is out of memory.
_PAUSE_SECONDS = 1, 2, 4
_Result = TypeVar("_Result")
_log = logging.getLogger("trtsub")


class Worker:
    def __init__(self, backend: Backend, settings: BuildSettings, timeout: float) -> None:
        self.backend, self.settings = backend, settings
        self._timeout = timeout
        self._identity: Identity | None = None
        self._supported: dict[str, bool] = {}
        self._process: Child | None = spare.take() or Child()
        self._is_open = False
        # Whether it has returned a failure that might not happen another time.
        self.has_unsure_failures = False
        # The library loads while the caller reads the model.
        self._process.send(hosted_builder.open_builder, backend, settings)

    def identity(self) -> Identity:
        if self._identity is None:
            self._opened()
        assert self._identity is not None
        return self._identity

    def supports(self, op: str) -> bool:
        if op not in self._supported:
            try:
                self._supported[op] = self._call(_STARTUP_SECONDS, hosted_builder.supports, op)
            except Died:
                # The parser will be asked about the node itself.
                return True
        return self._supported[op]

    def attempt(self, job: Job) -> Outcome:
        outcome: Outcome = self._call_and_rule_out_the_machine(hosted_builder.attempt, job)
        return outcome if job.plan or not outcome.failure else replace(outcome, parsed=False)

    def run_plans(self, function: Callable[..., _Result], *arguments: Any) -> _Result | Outcome:
        """Calls a module's function that runs plans. If one fails, it returns that Outcome."""
        reply: _Result | Outcome = self._call_and_rule_out_the_machine(function, *arguments)
        if isinstance(reply, Outcome):
            # The worker has been replaced, so the user has nothing to restart.
            return replace(reply, failure=reply.failure.partition(f" {RESTART}")[0].rstrip("."))
        return reply

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls a module's function that runs no plan. Raises Died if that crashes twice."""
        call = partial(self._call, self._timeout, function, *arguments)
        try:
            return call()  # type: ignore[no-any-return]
        except TimedOut:
            raise
        except Died:
            return call()  # type: ignore[no-any-return]

    def check_machine(self) -> None:
        """Raises unless a trivial engine builds and, with a device, runs."""
        if self._trivial_failure():
            self._check_a_new_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._process and self._process.is_idle and not self.settings.plugin_libraries:
            spare.keep(self._process)
            self._process = None
        self._stop()

    def _call_and_rule_out_the_machine(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A fault gets a second try, since the machine or an earlier job may have caused it."""
        for _ in range(2):
            reply = self._with_free_memory(function, *arguments)
            if not _is_failure(reply) or (not reply.parsed and not reply.may_pass):
                break
            if self._trivial_failure():
                self._check_a_new_process()
                reply = replace(reply, kind=FailureKind.FAULT)
            if reply.kind != FailureKind.FAULT:
                break
        self.has_unsure_failures |= _is_failure(reply) and reply.may_pass
        return reply

    def _check_a_new_process(self) -> None:
        """A sticky CUDA error lasts as long as its process, and fails even the trivial engine."""
        self._stop()
        if failure := self._trivial_failure():
            raise CompileError(f"{failure.rstrip('.')}. {self.identity().remedy}".rstrip())

    def _trivial_failure(self) -> str:
        identity = self.identity()
        about = f"even one Relu for {', '.join(identity.target)}"
        with tempfile.TemporaryDirectory() as folder:
            plan = Path(folder, "plan")
            if failure := self._with_free_memory(hosted_builder.attempt, trivial_job(plan)).failure:
                return f"{identity.backend} cannot build {about}: {failure}"
            run = run_trivial_engine, self.backend, self.settings.for_running, plan
            if identity.runs_here and (failure := self._with_free_memory(*run).failure):
                return f"{identity.backend} builds, but cannot run {about}: {failure}"
        return ""

    def _with_free_memory(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Waits for memory. A job that twice does not fit on an idle device is itself too large."""
        was_idle, tries = False, 0
        while _is_out_of_memory(reply := self._reply(function, *arguments)):
            # That frees all that this compile holds on the device.
            self._stop()
            # bad_alloc is about the host's memory, of which an idle GPU says nothing.
            is_idle = (
                "bad_alloc" not in reply.failure
                and self._reply(hosted_builder.is_device_idle) is True
            )
            if is_idle and was_idle:
                break
            if not is_idle:
                self._wait_for_memory(tries, reply.failure)
                tries += 1
            was_idle = is_idle
        return reply

    def _wait_for_memory(self, tries: int, complaint: str) -> None:
        if tries == len(_PAUSE_SECONDS):
            raise DeviceFullError(
                f"{self.backend.name} has too little free memory, after {tries + 1} tries: "
                f"{complaint.rstrip('.')}. Compile again when more is free, or for smaller ranges "
                "or a lower precision."
            )
        _log.info("The device is out of memory. Trying again in %g s", _PAUSE_SECONDS[tries])
        time.sleep(_PAUSE_SECONDS[tries])

    def _reply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A crash, a hang or an EngineError comes back as a failed Outcome."""
        try:
            return self._call(self._timeout, function, *arguments)
        except TimedOut as hang:
            return Outcome(str(hang), FailureKind.TIMED_OUT)
        except (Died, EngineError) as error:
            return Outcome(str(error), kind_of(str(error), FailureKind.FAULT))

    def _call(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        process = self._opened()
        try:
            return process.call(function, *arguments, timeout=timeout)
        except Died:
            self._stop()
            raise

    def _opened(self) -> Child:
        tries = 0
        while not (self._process and self._is_open):
            self._process = process = self._process or Child()
            try:
                opening = hosted_builder.open_builder, self.backend, self.settings
                self._identity = process.call(*opening, timeout=_STARTUP_SECONDS)
                self._is_open = True
            except Died as death:
                raise CompileError(f"{self.backend.name} does not start: {death}.") from None
            except EngineError as error:
                if not is_short_of_memory(str(error)):
                    raise
                self._stop()
                self._wait_for_memory(tries, str(error))
                tries += 1
        return self._process

    def _stop(self) -> None:
        process, self._process, self._is_open = self._process, None, False
        if process is not None:
            process.close()


def _is_failure(reply: object) -> bool:
    return isinstance(reply, Outcome) and bool(reply.failure)


def _is_out_of_memory(reply: object) -> bool:
    return isinstance(reply, Outcome) and reply.kind == FailureKind.OUT_OF_MEMORY
