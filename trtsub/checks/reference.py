"""The original model on ONNX Runtime, with the tensors that cross the cuts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx

from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import REFERENCE_FILE, SegmentEntry
from trtsub.bundle.reading import Bundle
from trtsub.cpu import Cpu, complaint
from trtsub.errors import RequestError

Values = dict[str, Any]


class Reference:
    def __init__(self, bundle: Bundle | Draft, cpu: Cpu) -> None:
        self._bundle, self._cpu = bundle, replace(cpu, spin=False)
        self._sessions: dict[tuple[bytes, bool], Any] = {}
        self._model = bundle.read(REFERENCE_FILE)

    def outputs(self, feed: Mapping[str, Any], optimize: bool = True) -> Values:
        return self._run(self._model, feed, optimize)

    def crossings(self, feed: Mapping[str, Any]) -> Values:
        """The value at each cut, except those that only arise inside a function or a body."""
        return self._run(self._with_crossings, feed, True)

    def segment(self, segment: SegmentEntry, feed: Mapping[str, Any], optimize: bool) -> Values:
        return self._run(self._bundle.read(str(segment.original or segment.source)), feed, optimize)

    @cached_property
    def _with_crossings(self) -> bytes:
        model = onnx.ModelProto.FromString(self._model)
        manifest = self._bundle.manifest
        written = {name for node in model.graph.node for name in node.output}
        crossing = (name for segment in manifest.program.segments for name in segment.outputs)
        added = (written & set(crossing)) - set(manifest.program.outputs)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(added))
        return model.SerializeToString() if added else self._model

    def _run(self, model: bytes, feed: Mapping[str, Any], optimize: bool) -> Values:
        try:
            if (model, optimize) not in self._sessions:
                cpu = replace(self._cpu, optimize=optimize)
                # From the folder: ONNX Runtime takes no weights from memory for a subgraph.
                self._sessions[model, optimize] = cpu.open(model, self._bundle.path)
            session = self._sessions[model, optimize]
            known = (*session.get_inputs(), *session.get_overridable_initializers())
            results = session.run(None, {e.name: feed[e.name] for e in known if e.name in feed})
        except Exception as error:
            raise RequestError(f"The original model fails: {complaint(error)}") from error
        return {
            each.name: value for each, value in zip(session.get_outputs(), results, strict=True)
        }
