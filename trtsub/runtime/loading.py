"""`trtsub.load`, and its options."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from trtsub.backends.cpu import Cpu
from trtsub.backends.cuda.drivers import DRIVERS
from trtsub.backends.runtime_protocol import RunSettings
from trtsub.bundle.reading import Bundle, PathLike
from trtsub.errors import choose
from trtsub.options import read_by
from trtsub.options.machine import MachineOptions
from trtsub.options.readers import whole_number, yes_or_no
from trtsub.runtime.engines import backend_of, open_runtime
from trtsub.runtime.fallbacks import POLICIES
from trtsub.runtime.load_check import LoadCheck
from trtsub.runtime.session import Session
from trtsub.store import Store


class LoadOptions(MachineOptions):
    # When an engine cannot serve: the CPU with a warning ("warn"), the CPU without one ("silent"),
    # or an EngineError ("error").
    fallback: Annotated[str, read_by(choose, POLICIES)] = "warn"
    driver: Annotated[str, read_by(choose, DRIVERS)] = "cuda-bindings"
    threads: Annotated[int, read_by(whole_number, 0)] = 0
    concurrency: Annotated[int, read_by(whole_number, 1)] = 4
    cuda_graphs: Annotated[bool, read_by(yes_or_no)] = False

    @property
    def cpu(self) -> Cpu:
        return Cpu(self.threads, self.op_libraries)

    @property
    def check(self) -> LoadCheck:
        return LoadCheck(Store(self.cache_dir) if self.cache_dir else None)

    @property
    def run_settings(self) -> RunSettings:
        return RunSettings(
            device=self.device,
            driver=self.driver,
            threads=self.threads,
            concurrency=self.concurrency,
            cuda_graphs=self.cuda_graphs,
            plugin_libraries=self.plugin_libraries,
            cache_dir=self.cache_dir,
        )


def load(
    bundle: PathLike,
    *,
    fallback: str | None = None,
    device: int | None = None,
    driver: str | None = None,
    threads: int | None = None,
    concurrency: int | None = None,
    cuda_graphs: bool | None = None,
    op_libraries: Iterable[PathLike] | None = None,
    plugin_libraries: Iterable[PathLike] | None = None,
    cache_dir: PathLike | bool | None = None,
) -> Session:
    """Opens a bundle. A plan is native code: load only bundles that you trust.

    An option that is None has its default, which `LoadOptions` gives.
    """
    given = locals()
    chosen = LoadOptions.read({name: given[name] for name in LoadOptions.model_fields})
    return _session(Bundle(bundle), chosen, chosen.run_settings)


def load_for_timing(bundle: PathLike, **options: Any) -> Session:
    """As `load`, but a shape's own kernels are compiled before it runs, so that those are timed."""
    chosen = LoadOptions.read(options)
    return _session(Bundle(bundle), chosen, replace(chosen.run_settings, specialization="eager"))


def load_without_fallbacks(bundle: Bundle, options: LoadOptions) -> Session:
    """For a caller with a better fallback of its own. It raises NoDevice, and a request Refused."""
    runtime = partial(backend_of(bundle).runtime, options.run_settings)
    return Session(bundle, options.cpu, runtime, "error", options.concurrency, options.check)


def _session(bundle: Bundle, options: LoadOptions, settings: RunSettings) -> Session:
    runtime = partial(open_runtime, bundle, settings, options.fallback)
    return Session(
        bundle, options.cpu, runtime, options.fallback, options.concurrency, options.check
    )
