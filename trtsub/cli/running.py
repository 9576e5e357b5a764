"""The commands that run a bundle."""

import json
from pathlib import Path
from typing import Any

import click

import trtsub
from trtsub.cli.compiling import (
    cache_flags,
    given_options,
    library_flags,
    metric_flag,
    several,
    with_the_rest,
)
from trtsub.cli.output import flags, json_flag, narration, show
from trtsub.report.layout import lines_of, table

device_flags = flags(
    click.option("--device", type=int, metavar="N", help="Which GPU. Default: 0."),
    click.option("--driver", metavar="NAME", help="cuda-bindings (default) or pycuda."),
    library_flags,
)
session_flags = flags(
    click.option("--fallback", metavar="NAME", help="warn (default), error or silent."),
    click.option("--threads", type=int, metavar="N", help="CPU threads. Default: all."),
    click.option("--concurrency", type=int, metavar="N", help="Requests at once. Default: 4."),
    click.option("--cuda-graphs", is_flag=True, default=None, help="Replay CUDA graphs."),
    cache_flags,
)
request_flags = flags(
    several("--inputs", "--samples", metavar="PATH", help="Requests: .npz, .npy, or a folder."),
    click.argument("more_inputs", nargs=-1, metavar=""),
)


def requests(given: dict[str, Any]) -> tuple[str, ...] | None:
    return with_the_rest(given.pop("inputs"), given.pop("more_inputs")) or None


@click.command()
@click.argument("bundle")
@click.option("--inputs", required=True, type=Path, metavar="PATH", help=".npz, .npy or folder.")
@click.option("--outputs", type=Path, metavar="OUT.npz", help="Where to save the outputs.")
@session_flags
@device_flags
@json_flag
def run(bundle: str, inputs: Path, outputs: Path | None, as_json: bool, **given: Any) -> None:
    """Answer one request, and say what served it."""
    from trtsub.requests.files import read_request, requests_at, with_names, write_npz
    from trtsub.runtime.sequence.decoder_state import as_a_first_step

    path, *others = requests_at(inputs.expanduser())
    if others:
        raise click.UsageError(
            f"run answers one request, and '{inputs}' holds {len(others) + 1}. "
            f"Name one, such as '{path}'."
        )
    request = read_request(path)
    if outputs and outputs.expanduser().resolve() == path.resolve():
        raise click.UsageError("--outputs is the same file as --inputs, which would be lost.")
    if outputs and not outputs.expanduser().parent.is_dir():
        raise click.UsageError(f"--outputs is in the folder '{outputs.parent}', which is missing.")
    with narration(), trtsub.load(bundle, **given_options(given)) as session:
        feed = with_names(request, [port.name for port in session.get_inputs()])
        manifest = session.core.manifest
        results = session.run(None, as_a_first_step(feed, manifest.decoder, manifest.inputs))
    arrays = {port.name: each for port, each in zip(session.get_outputs(), results, strict=True)}
    if outputs:
        write_npz(outputs.expanduser(), arrays)
    described: dict[str, Any] = {
        name: {"dtype": str(each.dtype), "shape": each.shape} if hasattr(each, "dtype") else {}
        for name, each in arrays.items()
    }
    stats = session.stats()
    if as_json:
        click.echo(json.dumps({"outputs": described, "stats": stats}, indent=1))
        return
    served = [
        (n, s["engine_runs"], s["cpu_runs"], ", ".join(s["fallbacks"])) for n, s in stats.items()
    ]
    shapes = [
        (n, d.get("dtype", "(no tensor)"), list(d.get("shape", ()))) for n, d in described.items()
    ]
    lines = table([("Segment", "Engine runs", "CPU runs", "Fallback"), *served], left=(0, 3))
    click.echo(lines_of([*lines, "", *table([("Output", "Type", "Shape"), *shapes], (0, 1, 2))]))


@click.command()
@click.argument("bundle")
@request_flags
@several("--tolerance", metavar="[OUTPUT=]ERROR", help="The error allowed. Default: by precision.")
@metric_flag
@click.option("--require-plans", is_flag=True, help="Fail if no plan ran, as with no GPU.")
@click.option("--atol", type=float, help="The absolute error allowed. Default: 1e-5.")
@device_flags
@json_flag
def verify(bundle: str, as_json: bool, **given: Any) -> None:
    """Compare each segment, and the whole, with the original model."""
    with narration():
        result = trtsub.verify(bundle, requests(given), **given_options(given))
    show(result, as_json)
    click.get_current_context().exit(0 if result.ok else 1)


@click.command()
@click.argument("bundle")
@request_flags
@click.option("--runs", type=int, metavar="N", help="Timed runs of each request. Default: 10.")
@click.option(
    "--values", is_flag=True, help="Describe each segment's outputs, and the reference's."
)
@click.option("--trace", metavar="FILE.json", help="Write a Chrome trace, for Perfetto.")
@session_flags
@device_flags
@json_flag
def profile(bundle: str, trace: str | None, as_json: bool, **given: Any) -> None:
    """Time each segment, with transfer and compute apart."""
    with narration():
        result = trtsub.profile(bundle, requests(given), **given_options(given))
    show(result, as_json)
    if trace:
        result.save_trace(trace)


@click.command()
@click.argument("bundle")
@request_flags
@click.option("--seconds", type=float, help="Timed seconds for each contender. Default: 3.")
@click.option("--warmup", type=int, metavar="N", help="Untimed runs before those. Default: 5.")
@session_flags
@device_flags
@json_flag
def bench(bundle: str, as_json: bool, **given: Any) -> None:
    """Measure latency, by turns with ONNX Runtime and the bare engine."""
    from trtsub.profiling import benchmark

    with narration():
        result = benchmark.bench(bundle, requests(given), **given_options(given))
    show(result, as_json)


COMMANDS = run, verify, profile, bench
