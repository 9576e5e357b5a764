"""`trtsub.load`."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from trtsub.backends.cuda.device import DRIVERS
from trtsub.backends.protocol import RunSettings
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.cpu import Cpu
from trtsub.errors import OptionError, choose
from trtsub.runtime.engines import backend_of, open_runtime
from trtsub.runtime.fallbacks import POLICIES
from trtsub.runtime.session import Session
from trtsub.settings import cache_folder, library_paths, whole_number, yes_or_no


def load(
    bundle: PathLike,
    *,
    fallback: str = "warn",
    device: int = 0,
    driver: str = "cuda-bindings",
    threads: int = 0,
    concurrency: int = 4,
    cuda_graphs: bool = False,
    op_libraries: Iterable[PathLike] = (),
    plugin_libraries: Iterable[PathLike] = (),
    cache_dir: PathLike | bool | None = None,
) -> Session:
    """Opens a bundle. A plan is native code: load only bundles that you trust.

    When an engine cannot serve, `fallback` chooses the CPU with a warning ("warn"), the CPU
    without one ("silent"), or an EngineError ("error").
    """
    cpu, settings, policy = read_load_options(
        fallback=fallback,
        device=device,
        driver=driver,
        threads=threads,
        concurrency=concurrency,
        cuda_graphs=cuda_graphs,
        op_libraries=op_libraries,
        plugin_libraries=plugin_libraries,
        cache_dir=cache_dir,
    )
    return _session(Bundle(bundle), cpu, settings, policy)


def load_for_timing(bundle: PathLike, **options: Any) -> Session:
    """As `load`, but a shape's own kernels are compiled before it runs, so that those are timed."""
    if unknown := options.keys() - (load.__kwdefaults__ or {}):
        raise OptionError(f"Unknown option '{min(unknown)}'.")
    cpu, settings, policy = read_load_options(**options)
    return _session(Bundle(bundle), cpu, replace(settings, specialization="eager"), policy)


def load_without_fallbacks(bundle: Bundle, **options: Any) -> Session:
    """For a caller with a better fallback of its own. It raises NoDevice, and a request Refused."""
    cpu, settings, _ = read_load_options(**options)
    runtime = partial(backend_of(bundle).runtime, settings)
    return Session(bundle, cpu, runtime, "error", settings.concurrency)


def _session(bundle: Bundle, cpu: Cpu, settings: RunSettings, policy: str) -> Session:
    runtime = partial(open_runtime, bundle, settings, policy)
    return Session(bundle, cpu, runtime, policy, settings.concurrency)


def read_load_options(**given: Any) -> tuple[Cpu, RunSettings, str]:
    options = dict(load.__kwdefaults__ or {}) | given
    policy = choose("fallback", options.pop("fallback"), POLICIES)
    most = whole_number("concurrency", options.pop("concurrency"), least=1)
    graphs = yes_or_no("cuda_graphs", options.pop("cuda_graphs"))
    cpu, settings = read_run_options(**options)
    return cpu, replace(settings, concurrency=most, cuda_graphs=graphs), policy


def read_run_options(
    device: int,
    driver: str,
    threads: int,
    op_libraries: Iterable[PathLike],
    plugin_libraries: Iterable[PathLike],
    cache_dir: PathLike | bool | None,
) -> tuple[Cpu, RunSettings]:
    settings = RunSettings(
        device=whole_number("device", device, least=0),
        driver=choose("driver", driver, DRIVERS),
        threads=whole_number("threads", threads, least=0),
        plugin_libraries=library_paths("plugin_libraries", plugin_libraries),
        cache_dir=cache_folder(cache_dir),
    )
    return Cpu(settings.threads, library_paths("op_libraries", op_libraries)), settings
