"""Results go to standard output. Progress and warnings go to standard error."""

import contextlib
import json
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from trtsub.errors import printable

Decorator = Callable[[Any], Any]
_QUIET_SECONDS = 5
_IDLE = "Working"

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")


def flags(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def show(result: Any, as_json: bool) -> None:
    click.echo(json.dumps(result.to_dict(), indent=1) if as_json else str(result))


@contextlib.contextmanager
def narration() -> Iterator[None]:
    """A spinner on a terminal. Elsewhere, a line every few seconds."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, emoji=False)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    spinner = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = spinner.add_task(_IDLE)
    done = threading.Event()

    def warn(message: object, *_: object, **__: object) -> None:
        console.print(f"Warning: {printable(str(message))}")

    def remind(started: float) -> None:
        while not (console.is_terminal or done.wait(_QUIET_SECONDS)):
            if (doing := spinner.tasks[0].description) != _IDLE:
                console.print(f"[{time.monotonic() - started:.0f} s] {doing}")

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                warn(record.getMessage())
            else:
                spinner.update(task, description=printable(record.getMessage()))

    logger, handler = logging.getLogger("trtsub"), Handler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    threading.Thread(target=remind, args=(time.monotonic(),), daemon=True).start()
    try:
        with (
            warnings.catch_warnings(),
            spinner if console.is_terminal else contextlib.nullcontext(),
        ):
            warnings.showwarning = warn
            yield
    finally:
        done.set()
        logger.removeHandler(handler)
        logger.setLevel(level)
