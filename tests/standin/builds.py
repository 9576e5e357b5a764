"""Notes what the real builder was given for each plan, which only a GPU can read from the plan."""

import copyreg
import hashlib
import importlib
import json
import os
from dataclasses import astuple, dataclass
from pathlib import Path
from unittest.mock import patch

from trtsub.backends.tensorrt import TensorRT

# In the environment, so that the stand-in of a test's child process finds the notes too.
_FOLDER = "STANDIN_BUILDS"


def watch(monkeypatch, folder):
    """A backend reaches its worker as a pickle, so that is where it gets its witness."""
    monkeypatch.setenv(_FOLDER, str(folder))
    monkeypatch.setitem(
        copyreg.dispatch_table, TensorRT, lambda backend: (_Watched, (*astuple(backend), folder))
    )


def configuration(digest):
    """That of the plan with this SHA-256, or None if no test built it."""
    note = Path(os.environ[_FOLDER], digest)
    return json.loads(note.read_bytes()) if note.exists() else None


@dataclass(frozen=True)
class _Watched(TensorRT):
    folder: Path

    def builder(self, settings):
        trt = importlib.import_module(self.module)
        with patch.object(trt, "Builder", noting_builder(trt, self.folder)):
            return super().builder(settings)


def noting_builder(trt, folder):
    class Builder(trt.Builder):
        """The real one, with every call passed on as it is."""

        def create_builder_config(self):
            self._profiles = []
            return super().create_builder_config()

        def create_optimization_profile(self):
            # A configuration tells how many profiles it has, but does not give them back.
            self._profiles.append(super().create_optimization_profile())
            return self._profiles[-1]

        def build_serialized_network(self, network, config):
            plan = super().build_serialized_network(network, config)
            if plan is not None:
                added = self._profiles[: config.num_optimization_profiles]
                profiles = [_ranges(network, each) for each in added or [None]]
                # A new context is on the first profile.
                note = profiles[0] | {"profiles": profiles}
                note["tf32"] = config.get_flag(trt.BuilderFlag.TF32)
                (folder / hashlib.sha256(plan).hexdigest()).write_text(json.dumps(note))
            return plan

    return Builder


def _ranges(network, profile):
    shapes, values = {}, {}
    for tensor in map(network.get_input, range(network.num_inputs)):
        name, shape = tensor.name, list(tensor.shape)
        shapes[name] = list(map(list, profile.get_shape(name))) if -1 in shape else [shape] * 3
        if tensor.is_shape_tensor:
            values[name] = profile.get_shape_input(name)
    return {"shapes": shapes, "values": values}
