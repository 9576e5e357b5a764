"""The `trtsub` command."""

import io
import sys

import click

from trtsub.cli import compiling, doctor, executing, exporting, maintenance, running
from trtsub.errors import Error
from trtsub.report.layout import lines_of


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Error, OSError) as error:
            raise click.ClickException(lines_of(str(error).split("\n"))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trtsub")
def main() -> None:
    """Compile ONNX models into TensorRT engines plus CPU segments, and run them."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


for _command in (
    *compiling.COMMANDS,
    *running.COMMANDS,
    executing.execute,
    exporting.export,
    *maintenance.COMMANDS,
    doctor.doctor,
):
    main.add_command(_command)
