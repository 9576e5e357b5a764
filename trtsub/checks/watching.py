"""Runs a bundle on the CPU, and keeps what passes between its segments."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trtsub.bundle.draft import Draft
from trtsub.cpu import Cpu
from trtsub.errors import BundleError, OptionError, RequestError
from trtsub.runtime.executor import Executor
from trtsub.runtime.schedule import Step
from trtsub.runtime.session import Session, watched_run

Values = dict[str, Any]


class Recorder:
    """A Watcher. It holds each step that ran, with its inputs and its outputs."""

    def __init__(self) -> None:
        self.runs: list[tuple[str, Values, Values]] = []

    def run(self, step: Step, values: list[Any], executor: Executor) -> None:
        def read(names: Iterable[str]) -> Values:
            return {name: values[step.slots[name]] for name in names}

        inputs = read(step.segment.inputs)
        step.run(values, executor)
        self.runs.append((step.segment.name, inputs, read(step.segment.outputs)))


def values_of(draft: Draft, cpu: Cpu, samples: Iterable[Mapping[str, Any]]) -> Iterator[Values]:
    try:
        with Session(draft, cpu, lambda: None, "silent", 1) as session:
            for sample in samples:
                watched_run(session, sample, recorder := Recorder())
                yield {**sample, **{n: v for *_, made in recorder.runs for n, v in made.items()}}
    except (BundleError, RequestError) as error:
        raise OptionError(f"The model fails on the samples: {error}") from error
