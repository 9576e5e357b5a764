"""The requests that a check runs: the user's, or one made up at the opt shapes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trtsub.bundle.manifest import Manifest
from trtsub.errors import OptionError
from trtsub.feeds import CONTAINERS, Port, Signature
from trtsub.graph.samples import SamplesLike, each_feed


def requests_for(manifest: Manifest, feeds: SamplesLike) -> Iterator[dict[str, Any]]:
    if feeds is None:
        yield made_up(manifest.inputs, {(e.name, e.kind): e.points[1] for e in manifest.ranges})
        return
    signature, is_empty = Signature(manifest.inputs, manifest.defaults), True
    for feed in each_feed(feeds):
        is_empty = False
        yield signature.check(feed)
    if is_empty:
        raise OptionError("The list of requests is empty. Give at least one.")


def made_up(ports: Iterable[Port], opt: Mapping[tuple[str, str], Sequence[Any]]) -> dict[str, Any]:
    """Floats are uniform from 0 to 1. Integers are ones, which are valid as most things."""
    generator = np.random.default_rng(0)
    feed = {}
    for port in ports:
        if port.dtype in (*CONTAINERS, "object"):
            raise OptionError(f"Input '{port.name}' is a {port.type}, so it needs real inputs.")
        shape = [
            size if isinstance(size, int) else 1
            for size in opt.get((port.name, "shape"), port.shape or ())
        ]
        values = generator.random(shape) if "float" in port.dtype else np.ones(shape)
        feed[port.name] = np.array(opt.get((port.name, "values"), values), port.dtype).reshape(
            shape
        )
    return feed
