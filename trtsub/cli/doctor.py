"""`trtsub doctor`: finds out what works here by building and running a small model."""

import json
import platform
import tempfile
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import click

import trtsub
from trtsub.backends import AUTOMATIC, BACKENDS
from trtsub.backends.cuda.drivers import DRIVERS, open_device
from trtsub.backends.protocol import Backend
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.backends.trivial_engine import trivial_model
from trtsub.cli.output import json_flag, narration
from trtsub.report.layout import lines_of

# Each is a distribution of the one module, which others provide too.
_ONNX_RUNTIMES = "onnxruntime", "onnxruntime-gpu"
_REPAIR = "pip install --force-reinstall --no-deps onnxruntime-gpu"


@click.command()
@json_flag
def doctor(as_json: bool) -> None:
    """Say what can be built and run here, and what to install for the rest."""
    with narration():
        found: dict[str, Any] = {
            "versions": _versions(),
            "conflicts": list(_conflicts()),
            "drivers": {driver: _try_driver(driver) for driver in DRIVERS},
            "backends": {name: _try_backend(backend) for name, backend in BACKENDS.items()},
        }
    click.echo(json.dumps(found, indent=1) if as_json else lines_of(_describe(found)))
    click.get_current_context().exit(
        0 if any(b["builds"] for b in found["backends"].values()) else 1
    )


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "trtsub": _installed("trtsub") or "not installed"}
    modules = {name: import_module(name) for name in ("onnx", "onnxruntime")}
    if not hasattr(modules["onnxruntime"], "__version__"):
        raise click.ClickException(
            "ONNX Runtime's files are gone, as happens when one of its two wheels is uninstalled. "
            f"Run `{_REPAIR}`."
        )
    return found | {name: module.__version__ for name, module in modules.items()}


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _conflicts() -> Iterator[str]:
    if all(map(_installed, _ONNX_RUNTIMES)):
        yield (
            "onnxruntime and onnxruntime-gpu are both installed. They share their files, so the "
            "later one has overwritten the other. trtsub works with either. If ONNX Runtime has "
            f"lost its GPU providers, run `{_REPAIR}`."
        )
    if all(map(_installed, ("tensorrt-cu12", "tensorrt-cu13"))):
        yield (
            "tensorrt-cu12 and tensorrt-cu13 are both installed, and share their files. Uninstall "
            "both, with their -libs and -bindings, then install one of the extras `cuda12` and "
            "`tensorrt`."
        )


def _try_driver(driver: str) -> dict[str, str | None]:
    try:
        device = open_device(driver, 0)
    except (NoDevice, trtsub.Error) as error:
        return {"gpu": None, "problem": str(error)}
    return {"gpu": f"{device.name} ({device.capability})", "problem": None}


def _try_backend(backend: Backend) -> dict[str, Any]:
    found: dict[str, Any] = {"version": None, "builds": False, "runs": False, "problem": None}
    if not backend.installed():
        return found | {"problem": f"It is not installed. {backend.how_to_install}"}
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "probe.trtsub")
        try:
            options = {"backend": backend.name, "require_full": True, "cache_dir": False}
            report = trtsub.compile(trivial_model(), bundle, **options).to_dict()
            found |= {
                "version": report["backend_version"],
                "builds": True,
                "target": report["target"],
            }
            result = trtsub.verify(bundle)
        except trtsub.Error as error:
            return found | {"problem": " ".join(str(error).split())}
    if result.ran != "plan":
        return found | {"problem": "Its engines need an NVIDIA GPU and its driver."}
    return found | {"runs": result.ok, "problem": None if result.ok else "It gave a wrong result."}


def _describe(found: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{name} {number}" for name, number in found["versions"].items())
    for conflict in found["conflicts"]:
        yield from ("", conflict)
    yield from ("", "GPU")
    for driver, each in found["drivers"].items():
        yield f"  {driver}: {each['gpu'] or each['problem']}"
    yield from ("", "Backends")
    for name, each in found["backends"].items():
        builds = f"builds for {', '.join(each['target'])}" if each["builds"] else "does not build"
        runs = "runs" if each["runs"] else "does not run"
        yield f"  {' '.join(filter(None, (name, each['version'])))}: {builds}; {runs} here"
        if each["problem"]:
            yield f"    {each['problem']}"
    if not any(found["backends"][backend.name]["runs"] for backend in AUTOMATIC):
        yield from ("", "TensorRT engines will not run here. Their segments fall back to the CPU.")
