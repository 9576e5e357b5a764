"""The command that hands a bundle to a server."""

from typing import Any

import click

from trtsub.cli.compiling import given_options, library_flags
from trtsub.cli.output import narration
from trtsub.errors import printable
from trtsub.options.readers import library_paths, path_of, whole_number


@click.command()
@click.argument("bundle")
@click.option("--triton", required=True, metavar="REPOSITORY", help="Triton's model repository.")
@click.option("--name", metavar="NAME", help="The model's name there. Default: the bundle's.")
@click.option("--batch", is_flag=True, help="Join requests along the first axis.")
@click.option("--instances", default=1, metavar="N", help="Sessions for each device. Default: 1.")
@click.option("--fallback", metavar="NAME", help="warn (default), error or silent.")
@click.option("--threads", type=int, metavar="N", help="CPU threads. Default: all.")
@library_flags
def export(
    bundle: str, triton: str, name: str | None, batch: bool, instances: int, **given: Any
) -> None:
    """Write a model for Triton Inference Server's Python backend."""
    from trtsub.bundle.reading import Bundle
    from trtsub.runtime.loading import LoadOptions
    from trtsub.serving import triton_export

    options = given_options(given)
    # A mistake is told now, and not when the server starts.
    LoadOptions.read(options)
    for option in options.keys() & {"op_libraries", "plugin_libraries"}:
        options[option] = library_paths(option, options[option])
    count = whole_number("instances", instances, least=1, most=1024)
    repository = path_of("triton", triton)
    with narration():
        folder = triton_export.export(Bundle(bundle), repository, name, batch, count, options)
    click.echo(printable(f"Wrote the model '{folder.name}' to {folder}"))
