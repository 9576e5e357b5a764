"""The requests that a check runs: the user's, or one made up at the opt shapes of each profile."""

from collections.abc import Iterator
from typing import Any

from trtsub.bundle.manifest import Manifest
from trtsub.errors import OptionError
from trtsub.requests.feeds import Signature, made_up
from trtsub.requests.files import with_names
from trtsub.runtime.sequence.decoder_state import as_a_first_step
from trtsub.shapes.ranges.samples import SamplesLike, each_labelled_feed


def requests_for(manifest: Manifest, feeds: SamplesLike) -> Iterator[dict[str, Any]]:
    return (request for _, request in labelled_requests_for(manifest, feeds))


def labelled_requests_for(
    manifest: Manifest, feeds: SamplesLike
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with its file, or else its position."""
    if feeds is None:
        for number, points in enumerate(manifest.opt_points_by_profile.values()):
            yield str(number), made_up(manifest.inputs, points)
        return
    signature, is_empty = Signature(manifest.inputs, manifest.defaults), True
    for label, feed in each_labelled_feed(feeds):
        is_empty = False
        named = with_names(feed, signature.input_names)
        yield label, signature.check(as_a_first_step(named, manifest.decoder, manifest.inputs))
    if is_empty:
        raise OptionError("The list of requests is empty. Give at least one.")
