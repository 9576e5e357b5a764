"""The commands that take a model."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import trtsub
from trtsub.cli.output import flags, json_flag, narration, show
from trtsub.cli.shape_flags import read_dims, read_shape_values, read_shapes
from trtsub.errors import printable
from trtsub.report.layout import plural
from trtsub.report.text import kernel_list
from trtsub.store.files import replacing


def several(
    *names: str, metavar: str, help: str
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(*names, multiple=True, metavar=metavar, help=help)


library_flags = flags(
    several("--op-library", "op_libraries", metavar="FILE", help="ONNX Runtime custom ops."),
    several("--plugin-library", "plugin_libraries", metavar="FILE", help="TensorRT plugins."),
)
metric_flag = click.option(
    "--metric", metavar="NAME", help="Judge by cosine, top1, kl or MODULE:FUNCTION."
)
cache_flags = flags(
    click.option("--cache-dir", metavar="FOLDER", help="Default: the user's cache folder."),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
)
builder_flags = flags(
    click.option(
        "--backend", metavar="NAME", help="auto (default), tensorrt, tensorrt-rtx or openvino."
    ),
    click.option("--device", type=int, metavar="N", help="The GPU to build and check on: 0."),
    several("--target", metavar="SM,...", help="Compute capabilities, such as 8.6,8.9."),
    click.option("--workspace", metavar="SIZE", help="The builder's memory limit, such as 2G."),
    click.option("--optimization-level", type=int, metavar="0-5", help="TensorRT's own setting."),
    click.option("--build-timeout", type=float, metavar="SECONDS", help="For each build: 1800."),
    click.option("--no-check", is_flag=True, help="Do not run the engines to check them."),
)
_quantization_flags = flags(
    several("--samples", metavar="PATH", help="Real requests: .npz, .npy, or a folder."),
    click.argument("more_samples", nargs=-1, metavar=""),
    several("--fp32-nodes", metavar="GLOB,...", help="Node names that stay in fp32."),
    several("--skip-quant", metavar="GLOB,...", help="Node names to mark skip_quant."),
    click.option("--weight-only", is_flag=True, help="Quantize no activation."),
    click.option("--observer", metavar="NAME", help="How to calibrate. Default: mse."),
    click.option("--scales", metavar="FILE.json", help="Saved scales, in place of calibration."),
    click.option("--save-scales", metavar="FILE.json", help="Where to save the scales."),
)
model_flags = flags(
    click.option("--config", type=Path, metavar="FILE.toml", help="Any options. Flags win."),
    click.option("--context", type=int, metavar="N", help="A decoder's longest sequence."),
    several("--dim", "--dims", "dims", metavar="NAME=MIN:OPT:MAX", help="A named dimension."),
    several("--shapes", metavar="x:1x3,...", help="One shape for each dynamic input."),
    several("--min-shapes", metavar="x:1x3,...", help="The smallest shapes that engines take."),
    several("--opt-shapes", metavar="x:1x3,...", help="The shapes that they are tuned for."),
    several("--max-shapes", metavar="x:1x3,...", help="The largest shapes that they take."),
    several("--shape-values", metavar="n:MIN/OPT/MAX", help="The values of a shape tensor."),
    click.option(
        "--precision",
        metavar="NAME",
        help="fp32 (default), tf32, fp16, bf16, int8, fp8, int8+fp16, fp8+fp16, int4+fp16.",
    ),
    several(
        "--tolerance",
        metavar="[OUTPUT=]ERROR",
        help="The error to hold. Default: by precision. inf: none.",
    ),
    metric_flag,
    several("--fp32-tensors", metavar="GLOB,...", help="Tensor names that stay in fp32."),
    several("--white-ops", metavar="OP,...", help="More op types to run in 16 bits."),
    several("--black-ops", metavar="OP,...", help="More op types to keep in fp32."),
    _quantization_flags,
    click.option("--rules", metavar="NAME", help="default or paddle."),
    click.option("--order", metavar="NAME", help="dependency (default) or file."),
    click.option("--offload", metavar="NAME", help="profitable (default) or all."),
    several("--cpu-ops", metavar="OP,...", help="Op types to keep on the CPU."),
    several("--cpu-nodes", metavar="GLOB,...", help="Node names to keep on the CPU."),
    click.option("--require-full", is_flag=True, help="Fail if any node stays on the CPU."),
    click.option("--min-offload", metavar="SHARE", help="Fail under this share of FLOPs: 99%."),
    click.option("--max-engines", type=int, metavar="N", help="Fail with more engines than this."),
    click.option("--min-lowered", metavar="SHARE", help="Fail with less matrix work below fp32."),
    several("--plugin", metavar="MODULE", help="A module or file of tellers and converters."),
    builder_flags,
    library_flags,
    cache_flags,
    json_flag,
)


def given_options(given: dict[str, Any]) -> dict[str, Any]:
    """The flags that were set, as keyword arguments."""
    options = {k: v for k, v in given.items() if v is not None and v is not False and v != ()}
    turned_off = {"no_cache": "cache_dir", "no_check": "check"}
    off = {name: False for flag, name in turned_off.items() if options.pop(flag, False)}
    return options | off


def with_the_rest(files: tuple[str, ...], rest: tuple[str, ...]) -> tuple[str, ...]:
    """A shell turns `--samples *.npz` into one value and many arguments."""
    if rest and not files:
        raise click.UsageError(f"Got unexpected extra argument ({rest[0]}).")
    return files + rest


def model_options(given: dict[str, Any]) -> dict[str, Any]:
    shapes = (given.pop(f"{each}shapes") for each in ("", "min_", "opt_", "max_"))
    given["shapes"] = read_shapes(*shapes) or None
    given["dims"] = read_dims(given["dims"]) or None
    given["shape_values"] = read_shape_values(given["shape_values"]) or None
    given["samples"] = with_the_rest(given["samples"], given.pop("more_samples"))
    options = given_options(given)
    if path := options.pop("config", None):
        from trtsub.cli.config_file import with_config

        return with_config(path.expanduser(), options)
    return options


def _naming_config(path: Path | None) -> contextlib.AbstractContextManager[None]:
    from trtsub.cli.config_file import naming_config

    return naming_config(path.expanduser()) if path else contextlib.nullcontext()


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="BUNDLE", help="The folder to write.")
@model_flags
def compile(model: str, output: str, as_json: bool, **given: Any) -> None:
    """Compile an ONNX model into a bundle."""
    config, options = given["config"], model_options(given)
    with narration(), _naming_config(config):
        report = trtsub.compile(model, output, **options)
    show(report, as_json)


@click.command()
@click.argument("model", metavar="MODEL|BUNDLE")
@click.option("--build", is_flag=True, help="Ask the builder too, so that the report is final.")
@click.option("--kernels", is_flag=True, help="List each engine's kernels. Implies --build.")
@click.option("--html", type=Path, metavar="FILE.html", help="Write the report as a page too.")
@click.option("--profile", type=Path, metavar="FILE.json", help="Timings, from profile --json.")
@model_flags
def explain(
    model: str,
    build: bool,
    kernels: bool,
    html: Path | None,
    profile: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Show the segments, and why each CPU node is on the CPU."""
    if profile and not html:
        raise click.UsageError("--profile adds timings to the page, so it needs --html.")
    if html and html.suffix.lower() not in (".html", ".htm") and html.exists():
        raise click.UsageError(f"--html would overwrite '{html}', which is no page.")
    try:
        timings = profile and json.loads(profile.expanduser().read_bytes())
    except ValueError as error:
        raise trtsub.OptionError(f"The profile '{profile}' is not JSON: {error}.") from error
    config, options = given["config"], model_options(given)
    with narration(), _naming_config(config):
        report = trtsub.explain(model, build=build or kernels, **options)
    if html:
        with replacing(html.expanduser()) as draft:
            draft.write_text(report.to_html(timings), "utf-8")
    show(report, as_json)
    if kernels and not as_json:
        click.echo(kernel_list(report.to_dict()))


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="FILE.onnx", help="The model to write.")
@click.option("--precision", metavar="NAME", help="int8 (default) or fp8.")
@click.option("--bits", type=int, metavar="2-8", help="Default: 8.")
@click.option("--fake", is_flag=True, help="Write float arithmetic in place of Q/DQ.")
@_quantization_flags
@json_flag
def quantize(model: str, output: str, as_json: bool, **given: Any) -> None:
    """Write the quantized model as plain ONNX."""
    given["samples"] = with_the_rest(given["samples"], given.pop("more_samples"))
    with narration():
        layers = trtsub.quantize(model, output, **given_options(given))
    summary = printable(f"Wrote {output}, with {plural(len(layers), 'layer')} quantized.")
    click.echo(json.dumps({"output": output, "layers": layers}, indent=1) if as_json else summary)


COMMANDS = compile, explain, quantize
