"""A bundle that is not written yet, which a session opens all the same."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtsub.bundle.manifest import Manifest, ProgramEntry, SegmentEntry
from trtsub.requests.feeds import Port


@dataclass(frozen=True)
class Draft:
    manifest: Manifest
    # The folder of the weights.
    path: Path
    files: Mapping[str, bytes | Path]

    @property
    def weights(self) -> Path:
        return self.path

    def read(self, name: str) -> bytes:
        file = self.files[name]
        return file if isinstance(file, bytes) else file.read_bytes()

    def forget(self, name: str) -> None:
        """Does nothing, since a draft holds no file open."""

    def check_unchanged(self) -> None:
        """Does nothing, since no other process knows of a draft's files."""

    def release_pages(self) -> None:
        """Does nothing, since a draft maps no file into memory."""

    def only(self, segment: SegmentEntry) -> "Draft":
        """One segment as a whole model."""
        program = ProgramEntry(inputs=segment.inputs, outputs=segment.outputs, segments=[segment])
        # A draft goes to the worker once for each engine, so it holds nothing of the others.
        used = {name for each in program.walk() for name in (*each.inputs, *each.outputs)}
        tensors = {name: self.manifest.tensors[name] for name in used}
        manifest = self.manifest.model_copy(update={"program": program, "tensors": tensors})
        files = {name: self.files[name] for name in segment.files}
        return Draft(manifest, self.path, files).as_a_part()

    def as_a_part(self) -> "Draft":
        """With the inputs and outputs of its program, which are inner tensors of the model."""
        program, tensors = self.manifest.program, self.manifest.tensors
        inputs, outputs = (
            [Port(name=name, type="", dtype=tensors[name].dtype, shape=None) for name in names]
            for names in (program.inputs, program.outputs)
        )
        changes: dict[str, Any] = {"inputs": inputs, "outputs": outputs}
        if decoder := self.manifest.decoder:
            # In a branch, the caches leave their engine under names of their own.
            engines = (each.engine for each in program.segments if each.engine)
            caches = next((each.cache.caches for each in engines if each.cache), {})
            own: dict[str, Any] = {"caches": caches, "held": [], "first_step": {}, "switch": None}
            changes["decoder"] = decoder.model_copy(update=own)
        manifest = self.manifest.model_copy(update=changes)
        return replace(self, manifest=manifest)
