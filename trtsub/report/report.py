from collections import defaultdict
from dataclasses import asdict
from typing import Any

from trtsub.backends.protocol import Kernels
from trtsub.bundle.manifest import Manifest, ProgramEntry, SegmentEntry
from trtsub.report.html import render_page
from trtsub.report.shortfalls import (
    kernel_warnings,
    kernels_by_profile,
    too_little_lowered,
    unchecked_engines,
    work_by_precision,
    worst_share,
)
from trtsub.report.text import render


class Report:
    """`print` it, or take `to_dict()`."""

    def __init__(self, manifest: Manifest, provisional: bool = False) -> None:
        self._manifest, self._provisional = manifest, provisional

    def __str__(self) -> str:
        return render(self.to_dict())

    def __repr__(self) -> str:
        summary = self.to_dict()
        return f"<Report: {summary['engines']} engines, {summary['offloaded_flops']:.1%} of FLOPs>"

    def to_html(self, profile: Any = None) -> str:
        """One self-contained page. `profile` is a Profile, or its `to_dict()`."""
        return render_page(
            self.to_dict(), profile.to_dict() if hasattr(profile, "to_dict") else profile
        )

    def to_dict(self) -> dict[str, Any]:
        manifest = self._manifest
        segments = list(manifest.program.walk())
        nodes = [node for segment in segments for node in segment.nodes]
        offloaded = [node for node in nodes if node.reason is None]
        total = sum(node.flops for node in nodes)
        share_of_nodes = len(offloaded) / len(nodes) if nodes else 0.0
        share_of_flops = worst_share(manifest, lambda node: node.reason is None)
        reasons = defaultdict(list)
        for node in nodes:
            if node.reason is not None:
                reasons[node.reason, node.reason_kind].append({"name": node.name, "op": node.op})
        alerts = [*manifest.alerts, *too_little_lowered(manifest)]
        # Where no check could be tried, as with no GPU, that heads the report but is no warning.
        checks = {each.name: each.checked for each in segments if each.checked and each.plan}
        unchecked = unchecked_engines(checks)
        return {
            "backend": manifest.build.backend,
            "backend_version": manifest.build.version,
            "target": list(manifest.build.target),
            "precision": str(manifest.build.precision),
            "provisional": self._provisional,
            "placement": manifest.placement,
            "engines": sum(segment.kind == "engine" for segment in segments),
            "nodes": len(nodes),
            "flops": total,
            "offloaded_nodes": share_of_nodes,
            "offloaded_flops": share_of_nodes if share_of_flops is None else share_of_flops,
            "work_by_precision": work_by_precision(manifest),
            "segments": self._segments(manifest.program),
            "cpu_reasons": [
                {"reason": reason, "kind": kind, "nodes": members}
                for (reason, kind), members in sorted(
                    reasons.items(), key=lambda item: -len(item[1])
                )
            ],
            "tensors": {n: t.model_dump(mode="json") for n, t in manifest.tensors.items()},
            "ranges": [each.model_dump(mode="json") for each in manifest.ranges],
            "profiles": {
                label: [each.model_dump(mode="json") for each in ranges]
                for label, ranges in manifest.profiles.items()
            },
            "context": manifest.decoder and manifest.decoder.context,
            "why_sequences_run_apart": manifest.decoder and manifest.why_sequences_run_apart,
            "is_judged_by_logits": manifest.is_judged_by_logits,
            "held_inputs": manifest.decoder.held if manifest.decoder else [],
            "state_inputs": list(manifest.decoder.states.values()) if manifest.decoder else [],
            "accuracy": manifest.accuracy and manifest.accuracy.model_dump(),
            "inexact": dict(manifest.inexact),
            "warnings": [*manifest.warnings, *kernel_warnings(manifest), *alerts],
            "alerts": list(dict.fromkeys([*alerts, *unchecked])),
        }

    def _segments(self, program: ProgramEntry) -> list[dict[str, Any]]:
        return [self._segment(segment) for segment in program.segments]

    def _segment(self, segment: SegmentEntry) -> dict[str, Any]:
        shown = {
            "name",
            "kind",
            "inputs",
            "outputs",
            "nodes",
            "source",
            "plan",
            "original",
            "engine",
            "checked",
        }
        return segment.model_dump(mode="json", include=shown) | {
            "flops": sum(node.flops for node in segment.nodes),
            "input_bytes": self._bytes(segment.inputs),
            "output_bytes": self._bytes(segment.outputs),
            "kernels": segment.kernels and _kernels(segment.kernels),
            "kernels_by_profile": {
                label: _kernels(each)
                for label, each in kernels_by_profile(segment).items()
                if label
            },
            "bodies": {key: self._segments(body) for key, body in segment.bodies.items()},
        }

    def _bytes(self, names: list[str]) -> int | None:
        sizes = [self._manifest.tensors[name].bytes for name in names]
        return None if None in sizes else sum(filter(None, sizes))


def _kernels(kernels: Kernels) -> dict[str, Any]:
    return {
        "count": len(kernels.launches),
        "fused_attention": sum(each.kind == "attention" for each in kernels.launches),
        "scratch_bytes": kernels.scratch_bytes,
        "list": [asdict(each) | {"nodes": list(each.nodes)} for each in kernels.launches],
    }
