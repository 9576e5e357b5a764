"""The commands that look after bundles and the cache."""

import json
from typing import Any

import click

import trtsub
from trtsub.cli.compiling import builder_flags, cache_flags, given_options, library_flags
from trtsub.cli.output import json_flag, narration, show
from trtsub.errors import printable
from trtsub.options.readers import cache_folder, size_in_bytes
from trtsub.report.layout import amount
from trtsub.store import Store


@click.command()
@click.argument("bundle")
@builder_flags
@library_flags
@cache_flags
@json_flag
def rebuild(bundle: str, as_json: bool, **given: Any) -> None:
    """Make new plans for this machine, from the bundle alone."""
    with narration():
        report = trtsub.rebuild(bundle, **given_options(given))
    show(report, as_json)


@click.command()
@click.argument(
    "action", type=click.Choice(["show", "clear"], case_sensitive=False), default="show"
)
@click.option("--cache-dir", metavar="FOLDER", help="Default: the user's cache folder.")
@click.option("--limit", metavar="SIZE", help="Set the most that it may hold, such as 20G.")
@json_flag
def cache(action: str, cache_dir: str | None, limit: str | None, as_json: bool) -> None:
    """Show or clear the cache of engines and refusals."""
    folder = cache_folder(cache_dir)
    assert folder is not None
    store = Store(folder)
    if limit is not None:
        store.save_limit(size_in_bytes("limit", limit))
    if action == "clear":
        store.clear()
    sizes = [status.st_size for status in store.entries().values()]
    found = {
        "folder": str(folder),
        "entries": len(sizes),
        "bytes": sum(sizes),
        "limit": store.limit,
    }
    used, most = amount(sum(sizes), "B"), amount(store.limit, "B")
    text = f"{folder}: {len(sizes)} entries, {used} of {most}"
    click.echo(json.dumps(found, indent=1) if as_json else printable(text))


COMMANDS = rebuild, cache
