"""`trtsub exec`: runs a program with trtsub's sessions in the place of ONNX Runtime's."""

import hashlib
import os
import shlex
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from trtsub.child import EXEC_VARIABLE
from trtsub.cli import program
from trtsub.cli.compiling import model_flags, model_options
from trtsub.errors import Error
from trtsub.report.layout import lines_of

_OWN_FLAGS = "--bundles", "--record", "--require-bundles", "--wait"


class _Exec(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What follows the command is the program's, even if it looks like ours."""
        takes_a_value = {
            flag
            for each in self.params
            if isinstance(each, click.Option) and not each.is_flag
            for flag in each.opts
        }
        end, flags = 0, []
        while end < len(args) and args[end].startswith("-") and args[end] not in ("-m", "--"):
            flags.append(args[end : end + 1 + (args[end] in takes_a_value)])
            end += len(flags[-1])
        of_compile = (each for each in flags if each[0].partition("=")[0] not in _OWN_FLAGS)
        ctx.meta["flags"] = [word for each in of_compile for word in each]
        ctx.meta["program"] = args[end + (args[end : end + 1] == ["--"]) :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "SCRIPT|-m MODULE|PROGRAM", "[ARGS]..."]


@click.command("exec", cls=_Exec)
@click.option("--wait", is_flag=True, help="Build each model's engines before its first answer.")
@click.option("--record", metavar="FOLDER", help="Save each model, some requests, and ranges.")
@click.option("--bundles", metavar="FOLDER", help="Serve each model by its bundle in this folder.")
@click.option("--require-bundles", is_flag=True, help="Refuse a model that has no bundle there.")
@model_flags
@click.pass_context
def execute(context: click.Context, /, as_json: bool, **given: Any) -> None:
    """Run a program that uses ONNX Runtime, unedited, on engines."""
    from trtsub.dropin.exec import folder as exec_folder
    from trtsub.dropin.exec import startup
    from trtsub.dropin.settings import Settings

    command = program.command_for(context.meta["program"])
    options = Settings.read(model_options(given)).as_options()
    if options["require_bundles"] and not options["bundles"]:
        raise click.UsageError("--require-bundles needs --bundles, the folder to find them in.")
    with tempfile.TemporaryDirectory(prefix="trtsub-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        if options.get("cache_dir") is False:
            # The workers still share their compiles, for as long as the program runs.
            options["cache_dir"] = folder / "cache"
        exec_folder.write_options(folder, options)
        paths = filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")])
        status = program.run(command, {EXEC_VARIABLE: name, "PYTHONPATH": os.pathsep.join(paths)})
        lines = list(_summary(folder, context.meta["flags"], given["wait"])) or [
            "No process of the program opened an ONNX Runtime session."
        ]
        click.echo(lines_of(lines), err=True)
        for line in _finish_recordings(folder):
            click.echo(lines_of([line]), err=True)
    program.end_as(status)


def _summary(folder: Path, flags: list[str], has_waited: bool) -> Iterator[str]:
    from trtsub.dropin.exec.folder import SERVED, TOO_SLOW, uses_in

    by_model = defaultdict(list)
    for use, counts in uses_in(folder):
        by_model[use.path, use.digest].append((use, counts))
    for found in by_model.values():
        uses, totals = [use for use, _ in found], [sum(counts) for _, counts in found]
        served, total = sum(counts[SERVED] for _, counts in found), sum(totals)
        label = uses[0].name if uses[0].path else f"A model given as bytes ({uses[0].digest[:8]})"
        busy = sum(map(bool, totals))
        where = f", in {busy} processes" if busy > 1 else ""
        share = served / max(1, total)
        yield f"{label}: engines served {served} of {total} requests ({share:.0%}){where}."
        if total and not (served or has_waited or any(use.report for use in uses)):
            yield "  No engine was ready. With --wait, the first request waits for the compile."
        if times := [use.times for use in uses if use.times]:
            ours, theirs = (1e3 * statistics.mean(each) for each in zip(*times, strict=True))
            yield f"  A request took {ours:.3g} ms on engines, and {theirs:.3g} ms on ONNX Runtime."
        if too_slow := sum(counts[TOO_SLOW] for _, counts in found):
            yield (
                f"  The engines were slower, so ONNX Runtime answered {too_slow}. "
                "With --offload all, they serve all the same."
            )
        reports = [e.report for e in uses if e.report and not e.report.is_relative_to(folder)]
        if reports and reports[-1].exists():
            yield _command("explain", reports[-1])
        elif uses[0].path:
            # No bundle is left, so the model is analysed again. That asks for any ranges it lacks.
            yield _command("explain", uses[0].path, *flags)


def _finish_recordings(folder: Path) -> Iterator[str]:
    from trtsub.dropin.bundles.recording import OPTIONS, finish_recording
    from trtsub.dropin.bundles.recording_folder import MODEL
    from trtsub.dropin.exec.folder import uses_in
    from trtsub.frontend.loading import digests_of_files

    recordings = {e.recording[0]: (e, e.recording[1]) for e, _ in uses_in(folder) if e.recording}
    for recorded, (use, options) in recordings.items():
        try:
            finish_recording(recorded, options)
        except (Error, OSError) as error:
            yield f"The ranges in '{recorded}' get no headroom: {error}"
        yield f"Recorded {use.name}. This compiles it, for `--bundles bundles`:"
        # New weights get another name, so that the bundle for a rollback stays.
        digest = hashlib.sha256(repr(digests_of_files(recorded / MODEL)).encode()).hexdigest()
        bundle = Path("bundles", f"{recorded.name}-{digest[:8]}.trtsub")
        yield _command("compile", recorded / MODEL, "--config", recorded / OPTIONS, "-o", bundle)


def _command(*words: str | Path) -> str:
    here = Path.cwd()
    short = (
        e.relative_to(here) if isinstance(e, Path) and e.is_relative_to(here) else e for e in words
    )
    return f"  trtsub {shlex.join(map(str, short))}"
