"""Runs what NVIDIA's parser made of an engine's ONNX, by TensorRT's documented meaning.

The ONNX itself is never read here, so an op that the parser misreads gives a wrong value.
"""

import hashlib

from tests.network.interpreter import Network
from tests.network.layers import Undefined, Untranslated
from trtsub.backends.cpu import Cpu
from trtsub.backends.host_lane import HostLane
from trtsub.bundle.reading import Bundle
from trtsub.checks.simulation import SimulatedRunner
from trtsub.runtime.session import Session

__all__ = ["Network", "Undefined", "Untranslated", "parsed_session"]


def parsed_session(bundle_path, fallback="error"):
    """A session whose engines are their parsed networks."""
    bundle = Bundle(bundle_path)
    return Session(bundle, Cpu(threads=1), lambda: _Runtime(bundle), fallback, 1)


class _Runtime(HostLane):
    description = "the parsed networks, in NumPy"

    def __init__(self, bundle):
        self._sources = {
            bundle.manifest.files[segment.plan]: bundle.path / segment.source
            for segment in bundle.manifest.program.walk()
            if segment.plan
        }

    def load(self, plan):
        return Network(self._sources[hashlib.sha256(plan).hexdigest()])

    def lane(self):
        return self

    def runner(self, engine, wiring):
        return SimulatedRunner(engine.run, wiring)
