"""Pays before the first request for what that would pay for, in every lane."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from trtsub.bundle.manifest import Manifest
from trtsub.errors import OptionError, RequestError
from trtsub.requests.feeds import made_up
from trtsub.runtime import engines
from trtsub.runtime.dispatch import Dispatcher, Wanted
from trtsub.runtime.executor import Executor
from trtsub.runtime.fallbacks import RUN_FAILED, Fallbacks, Refused
from trtsub.values import Value


def made_up_requests(manifest: Manifest) -> list[dict[str, Any]]:
    with contextlib.suppress(OptionError):
        return [made_up(manifest.inputs, opt) for opt in manifest.opt_points_by_profile.values()]
    return []


def warm(
    executors: Sequence[Executor],
    requests: Sequence[Mapping[str, Value]],
    is_real: bool,
    dispatcher: Dispatcher,
    fallbacks: Fallbacks,
) -> list[str]:
    """Runs the requests in each executor, and returns a message for each engine that failed."""
    assembly = dispatcher.assembly
    assert assembly is not None
    absent = (
        instruction for instruction in assembly.engine_instructions if instruction.engine is None
    )
    found = [f"{instruction.segment.name}: {instruction.load_error}" for instruction in absent]
    everything = Wanted(assembly.bundle.manifest.program.outputs)
    for executor in executors:
        failures = engines.create_runners(executor, assembly.engine_instructions)
        for name, error in failures.items():
            executor.has_failed = True
            fallbacks.allow(name, RUN_FAILED, error)
        for request in () if failures else requests:
            try:
                executor.clock = defaultdict(float)
                dispatcher.answer(request, everything, executor)
            except (RequestError, Refused) as error:
                # The model may refuse a made-up request. The contexts are made all the same.
                if is_real or (isinstance(error, Refused) and error.cause == RUN_FAILED):
                    raise
            finally:
                executor.clock = executor.seconds
            failed = (name for name, how, _ in executor.trail if how == RUN_FAILED)
            failures |= dict.fromkeys(failed, fallbacks.latest_failure)
        found += [f"{name}: {error}" for name, error in failures.items()]
    return found
