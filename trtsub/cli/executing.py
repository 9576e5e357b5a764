"""`trtsub exec`: runs a Python program with trtsub's sessions in the place of ONNX Runtime's."""

import atexit
import logging
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from trtsub.cli.compiling import model_flags, model_options
from trtsub.report.layout import lines_of

_RANGES = "dims", "profiles", "samples", "shapes"


class _Exec(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What follows the script or `-m MODULE` is the program's, even if it looks like ours."""
        takes_a_value = {
            flag
            for each in self.params
            if isinstance(each, click.Option) and not each.is_flag
            for flag in each.opts
        }
        end = 0
        while end < len(args) and args[end].startswith("-") and args[end] not in ("-m", "--"):
            end += 1 + (args[end] in takes_a_value)
        ctx.meta["flags"] = [each for each in args[:end] if each != "--wait"]
        ctx.meta["program"] = args[end + (args[end : end + 1] == ["--"]) :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "SCRIPT|-m MODULE", "[ARGS]..."]


@click.command("exec", cls=_Exec)
@click.option("--wait", is_flag=True, help="Build each model's engines before its first answer.")
@model_flags
@click.pass_context
def execute(context: click.Context, /, wait: bool, as_json: bool, **given: Any) -> None:
    """Run a program that uses ONNX Runtime, unedited, on engines."""
    from trtsub.serving.installing import put_in_place
    from trtsub.serving.usage import Usage, watched_sessions

    program, flags = context.meta["program"], context.meta["flags"]
    is_module = program[:1] == ["-m"]
    sys.argv = program[is_module:]
    if not sys.argv:
        raise click.UsageError("Name a script, or -m and a module.")
    if not (is_module or Path(sys.argv[0]).exists()):
        raise click.UsageError(f"There is no script '{sys.argv[0]}'. Leave out `python`, if any.")
    options, usages = model_options(given), dict[Any, Usage]()
    has_ranges = any(name in options for name in _RANGES)
    put_in_place(watched_sessions(usages), options | {"wait": wait})
    _log_to_standard_error()
    pid = os.getpid()

    def tell() -> None:
        # A fork inherits this call.
        if os.getpid() != pid:
            return
        lines = [line for each in list(usages.values()) for line in each.summary(flags, has_ranges)]
        click.echo(lines_of(lines or ["The program opened no ONNX Runtime session."]), err=True)

    # The program runs once the command has returned, so that its errors and status are its own.
    context.find_root().obj.append(lambda: _run(is_module))
    atexit.register(tell)


def _run(is_module: bool) -> None:
    """As `python` does. runpy's public calls take `__main__` back while threads still need it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    as_main, script = vars(runpy)["_run_module_as_main"], Path(sys.argv[0]).absolute()
    if is_module:
        sys.path.insert(0, str(Path.cwd()))
        as_main(sys.argv[0])
    elif pkgutil.get_importer(str(script)):
        # A folder or a zip file.
        sys.path.insert(0, str(script))
        as_main("__main__", alter_argv=False)
    else:
        sys.path.insert(0, str(script.resolve().parent))
        main.__file__ = str(script)
        exec(compile(script.read_bytes(), script, "exec"), vars(main))


def _log_to_standard_error() -> None:
    logger, handler = logging.getLogger("trtsub"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("trtsub: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
