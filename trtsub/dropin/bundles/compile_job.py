"""What the process that compiles for a session does."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtsub.backends.protocol import within
from trtsub.bundle.manifest import Manifest
from trtsub.bundle.reading import read_manifest
from trtsub.dropin.bundles.bundle_cache import BundleCache
from trtsub.dropin.kept_requests import Request
from trtsub.dropin.model_source import ModelSource


@dataclass(frozen=True)
class CompileOrder:
    model: ModelSource
    options: Mapping[str, Any]
    requests: Sequence[Request]
    # Whether the ranges are to come from the requests, and not from the options.
    learns_ranges: bool
    # The bundle that has proved too narrow or too inexact, or does not load.
    earlier: Manifest | None
    cache: BundleCache | None


def import_compiler() -> None:
    importlib.import_module("trtsub.compiler.pipeline")


def compile_or_fetch(order: CompileOrder, scratch: Path) -> Path:
    """Returns the bundle. One that another worker has cached is used if its ranges suffice."""
    cache, earlier, bundle = order.cache, order.earlier, order.model.bundle_path(scratch)
    if cache is None:
        _compile(order, earlier, bundle)
        return bundle
    with cache.lock():
        key = cache.new_key()
        if cache.fetch(key, bundle):
            found = read_manifest(bundle)
            if found != earlier and (not order.learns_ranges or _holds(found, order.requests)):
                return bundle
            earlier = found
        _compile(order, earlier, bundle)
        if read_manifest(bundle).is_cacheable and key == cache.key():
            cache.keep(key, bundle)
    return bundle


def _compile(order: CompileOrder, earlier: Manifest | None, bundle: Path) -> None:
    from trtsub.compiler.pipeline import compile
    from trtsub.compiler.range_proposals import has_a_cache, propose_ranges

    model, options = order.model.for_compile(), dict(order.options)
    options["samples"] = [*options.get("samples", ()), *map(_without_nan, order.requests)] or None
    if "context" in options and not has_a_cache(model, options):
        # One set of options serves all of a program's models, such as Whisper's encoder.
        del options["context"]
    if order.learns_ranges and order.requests and "profiles" not in options:
        ranges = _input_ranges(earlier) if earlier else {}
        ends = [{name: tuple(each[n]) for name, each in ranges.items()} for n in (0, 2) if ranges]
        # With no proposal, the requests' own ranges have to do.
        if proposed := propose_ranges(model, order.requests, options, ends):
            options["shapes"] = {**options.get("shapes", {}), **proposed}
    compile(model, bundle, **options)


def _without_nan(feed: Request) -> Request:
    """A backend may lose a NaN. One stray request must not cost the model its engines for that."""
    reals = {n: e for n, e in feed.items() if isinstance(e, np.ndarray) and e.dtype.kind == "f"}
    return {**feed, **{name: np.where(np.isnan(each), 0, each) for name, each in reals.items()}}


def _holds(manifest: Manifest, requests: Sequence[Request]) -> bool:
    ranges = _input_ranges(manifest).items()
    return all(within(getattr(r[n], "shape", p[1]), p) for r in requests for n, p in ranges)


def _input_ranges(manifest: Manifest) -> dict[str, Any]:
    shapes = (each for each in manifest.ranges if each.kind == "shape")
    return {each.name: each.points for each in shapes if each.name in manifest.program.inputs}
