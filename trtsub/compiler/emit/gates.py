"""The options that fail a compile whose result is not good enough to ship."""

import contextlib
from collections.abc import Iterator
from decimal import ROUND_FLOOR, Decimal
from typing import Annotated

from trtsub.bundle.manifest import Manifest, NodeEntry
from trtsub.errors import CompileError, OptionError
from trtsub.options import OptionsModel, read_by
from trtsub.options.readers import whole_number, yes_or_no
from trtsub.report import Report
from trtsub.report.layout import plural
from trtsub.report.shortfalls import share_below_fp32


def _read_share(option: str, value: object) -> float:
    typed = str(value).strip()
    with contextlib.suppress(ArithmeticError):
        share = Decimal(typed.removesuffix("%")) / (100 if typed.endswith("%") else 1)
        if 0 <= share <= 1:
            return float(share)
    raise OptionError(f"{option} is a share from 0 to 1, such as 0.99 or 99%. Got {value!r}.")


class Gates(OptionsModel):
    require_full: Annotated[bool, read_by(yes_or_no)] = False
    min_offload: Annotated[float | None, read_by(_read_share)] = None
    max_engines: Annotated[int | None, read_by(whole_number, 0)] = None
    min_lowered: Annotated[float | None, read_by(_read_share)] = None


def enforce(gates: Gates, manifest: Manifest) -> None:
    if failures := list(_failures(gates, manifest)):
        raise CompileError("\n".join(failures))


def _failures(gates: Gates, manifest: Manifest) -> Iterator[str]:
    report = Report(manifest).to_dict()
    on_cpu = [node for segment in manifest.program.walk() for node in segment.nodes if node.reason]
    if gates.require_full and on_cpu:
        yield (
            f"require_full is set, but {len(on_cpu)} of the nodes would run on the CPU:"
            f"{_with_reasons(on_cpu, 40)}"
        )
    if gates.min_offload is not None and report["offloaded_flops"] < gates.min_offload:
        heaviest = sorted(on_cpu, key=lambda node: -node.flops)
        yield (
            f"min_offload is {_percent(gates.min_offload)}, but engines hold "
            f"{_rounded_down(report['offloaded_flops'])} of the FLOPs.{_with_reasons(heaviest, 5)}"
        )
    if gates.max_engines is not None and report["engines"] > gates.max_engines:
        yield (
            f"max_engines is {gates.max_engines}, but the model takes "
            f"{plural(report['engines'], 'engine')}. `explain --build` shows what parts them."
        )
    if (
        gates.min_lowered is not None
        and (lowered := share_below_fp32(manifest)) < gates.min_lowered
    ):
        work = (f"{name} {_rounded_down(e)}" for name, e in report["work_by_precision"].items())
        yield (
            f"min_lowered is {_percent(gates.min_lowered)}, but {_rounded_down(lowered)} of the "
            f"Conv and MatMul work is below fp32, at the precision {report['precision']}: "
            f"{', '.join(work)}."
        )


def _with_reasons(nodes: list[NodeEntry], most: int) -> str:
    lines = "".join(f"\n  {node.op} '{node.name}': {node.reason}" for node in nodes[:most])
    rest = len(nodes) - most
    return f"{lines}\n  and {rest} more, which explain lists" if rest > 0 else lines


def _percent(share: float | Decimal) -> str:
    return f"{Decimal(str(share)).normalize():%}"


def _rounded_down(share: float) -> str:
    """The share in percent, rounded down, so that a near miss never reads as the limit itself."""
    return _percent(Decimal(str(share)).quantize(Decimal("0.0001"), ROUND_FLOOR))
