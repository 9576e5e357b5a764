"""Says where the engines fall short of the precision that was asked for."""

from collections import Counter
from collections.abc import Iterator

from trtsub.bundle.manifest import Manifest
from trtsub.errors import listing
from trtsub.report.layout import plural, share
from trtsub.settings import precision_parts

_USUAL = "TensorRT gives no reason. Any op on the scores but a scale or a mask can prevent it."
_ENOUGH = 0.9
_BITS = {"fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "int8": 8, "fp8": 8}
_PRODUCTS = "attention", "convolution", "gemm"


def work_by_precision(manifest: Manifest) -> dict[str, float]:
    work: Counter[str] = Counter()
    for node in (node for segment in manifest.program.walk() for node in segment.nodes):
        if node.precision and node.flops:
            work[node.precision] += node.flops
    return {name: part / work.total() for name, part in work.most_common()}


def too_little_lowered(manifest: Manifest) -> Iterator[str]:
    asked, work = manifest.build.precision, work_by_precision(manifest)
    widest = max(_BITS.get(part, 32) for part in asked.split("+"))
    # A label such as "fp32 with int8 weights" is what int8 with `weight_only` asks for.
    lowered = sum(
        part
        for label, part in work.items()
        if _BITS.get(label.split()[0], 32) <= widest or label.endswith(f"{asked} weights")
    )
    if work and widest < 32 and lowered < _ENOUGH:
        yield f"Only {share(lowered)} of the Conv and MatMul work is in {asked}."


def kernel_warnings(manifest: Manifest) -> Iterator[str]:
    asked = manifest.build.precision
    floats = _BITS.get(precision_parts(asked)[1], 32)
    unfused, widened = [], {}
    for segment in manifest.program.walk():
        if not (segment.engine and segment.kernels):
            continue
        launches, nodes = segment.kernels.launches, {node.name: node for node in segment.nodes}
        fused = {name for each in launches if each.kind == "attention" for name in each.nodes}
        fused.update(node.name for node in segment.nodes if node.kept_wide)
        unfused += [name for name in segment.engine.attention if name not in fused]
        for kernel in (each for each in launches if each.kind in _PRODUCTS and each.precision):
            for node in (nodes[name] for name in kernel.nodes if name in nodes):
                wanted = min(floats, _BITS.get(str(node.precision), 32))
                if node.precision and not node.kept_wide and _BITS[str(kernel.precision)] > wanted:
                    widened[node.name] = str(kernel.precision)
    if unfused and _BITS.get(asked) != 32:
        why = f"It needs 16 bits: try {asked}+fp16." if floats == 32 else _USUAL
        yield f"{plural(len(unfused), 'attention')} did not fuse, at {listing(unfused, 3)}. {why}"
    if widened:
        yield (
            f"{plural(len(widened), 'product')} came out wider than was asked, in "
            f"{' or '.join(sorted(set(widened.values())))}: {listing(widened, 3)}."
        )
