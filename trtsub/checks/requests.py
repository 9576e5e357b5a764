"""The requests that a check runs: the user's, or one made up at the opt shapes of each profile."""

from collections.abc import Iterator
from typing import Any

from trtsub.bundle.manifest import Manifest
from trtsub.errors import OptionError
from trtsub.requests.feeds import Signature, made_up
from trtsub.requests.files import with_names
from trtsub.runtime.decoding import as_a_first_step
from trtsub.shapes.samples import SamplesLike, each_feed


def requests_for(manifest: Manifest, feeds: SamplesLike) -> Iterator[dict[str, Any]]:
    if feeds is None:
        for points in manifest.opt_points_by_profile.values():
            yield made_up(manifest.inputs, points)
        return
    signature, is_empty = Signature(manifest.inputs, manifest.defaults), True
    for feed in each_feed(feeds):
        is_empty = False
        named = with_names(feed, signature.input_names)
        yield signature.check(as_a_first_step(named, manifest.decoder, manifest.inputs))
    if is_empty:
        raise OptionError("The list of requests is empty. Give at least one.")
