"""Says where the engines fall short of the precision that was asked for."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from trtsub.backends.protocol import Kernels
from trtsub.bundle.manifest import Checked, Manifest, NodeEntry, ProgramEntry, SegmentEntry
from trtsub.errors import listing
from trtsub.options.precision import NumberFormat
from trtsub.report.layout import plural, share

_USUAL = "TensorRT gives no reason. Any op on the scores but a scale or a mask can prevent it."
_BY_SIZE = "It fuses at the sizes of another profile."
_ENOUGH = 0.9
_BITS = {str(each): each.bits for each in NumberFormat}
# A label starts with its type: "bf16", or a quantized model's own, such as "uint8".
_NARROW = r"[a-z]+(4|8|16)(?!\d)"
_Test = Callable[[NodeEntry], bool]
_PRODUCTS = "attention", "convolution", "gemm"


def work_by_precision(manifest: Manifest) -> dict[str, float]:
    work = _work(manifest)
    return {name: part / work.total() for name, part in work.most_common()}


def share_below_fp32(manifest: Manifest) -> float:
    """Work on the CPU does not count, nor fp32 with narrow weights. With no work, it is all."""

    def is_lowered(node: NodeEntry) -> bool:
        return bool(re.match(_NARROW, str(node.precision)))

    found = worst_share(manifest, is_lowered, lambda node: bool(node.precision))
    return 1.0 if found is None else found


def worst_share(
    manifest: Manifest, counts: _Test, among: _Test = lambda node: True
) -> float | None:
    """The share of the FLOPs that count, in the worst profile and the worst branch of each If.

    A branch or a profile may serve nearly all requests, however little work one of those is.
    """

    def sums(program: ProgramEntry, profile: int, share: float) -> tuple[int, int]:
        """The part and the whole, along the branches that fall furthest short of that share."""
        pairs = []
        for segment in program.segments:
            for node in filter(among, segment.nodes):
                work = (node.flops, *node.later_flops)[min(profile, len(node.later_flops))]
                pairs.append((work * counts(node), work))
            bodies = [sums(body, profile, share) for body in segment.bodies.values()]
            pairs += sorted(bodies, key=lambda each: each[0] - share * each[1])[:1]
        return sum(part for part, _ in pairs), sum(whole for _, whole in pairs)

    found = []
    for profile in range(len(manifest.ranges_by_profile)):
        # Each round takes the branches that are worst at the last round's share, until none is.
        share = 2.0
        while (pair := sums(manifest.program, profile, share))[1] and pair[0] / pair[1] < share:
            found.append(share := pair[0] / pair[1])
    return min(found, default=None)


def _work(manifest: Manifest) -> Counter[str]:
    work: Counter[str] = Counter()
    for node in (node for segment in manifest.program.walk() for node in segment.nodes):
        if node.precision and node.flops:
            work[node.precision] += node.flops
    return work


def too_little_lowered(manifest: Manifest) -> Iterator[str]:
    asked, work = manifest.build.precision, work_by_precision(manifest)
    widest = asked.formats[-1].bits
    # A label such as "fp32 with int8 weights" is what int8 with `weight_only` asks for.
    narrow_weights = f"{asked.formats[0]} weights"
    lowered = sum(
        part
        for label, part in work.items()
        if _BITS.get(label.split()[0], 32) <= widest or label.endswith(narrow_weights)
    )
    if work and widest < 32 and lowered < _ENOUGH:
        yield f"Only {share(lowered)} of the Conv and MatMul work is in {asked}."


def unchecked_engines(checks: Mapping[str, Checked]) -> Iterator[str]:
    alike = defaultdict(list)
    for name, each in checks.items():
        if not each.requests:
            alike[each.note].append(name)
    for note, names in alike.items():
        yield f"No request has checked {listing(names, 4)}. {note}"


def kernels_by_profile(segment: SegmentEntry) -> dict[str, Kernels]:
    """One entry, with no name, where the backend did not tell several profiles apart."""
    if not (segment.engine and segment.kernels):
        return {}
    told = segment.kernels, *segment.kernels.later_profiles
    labels = segment.engine.profiles
    return dict(zip(labels, told, strict=True)) if len(labels) == len(told) > 1 else {"": told[0]}


def kernel_warnings(manifest: Manifest) -> Iterator[str]:
    asked = manifest.build.precision
    floats = asked.floats.bits
    unfused: dict[tuple[str, str], list[str]] = defaultdict(list)
    widened = {}
    for segment in manifest.program.walk():
        if not (segment.engine and segment.kernels):
            continue
        profiles = kernels_by_profile(segment)
        nodes = {node.name: node for node in segment.nodes}
        for name in segment.engine.attention:
            lacking = [label for label, kernels in profiles.items() if not _fuses(kernels, name)]
            if lacking and not (name in nodes and nodes[name].kept_wide):
                where = (
                    f" in the profile {listing(lacking)}" if len(lacking) < len(profiles) else ""
                )
                known = segment.engine.attention_obstacles.get(name, _USUAL)
                unfused[where, known].append(name)
        launches = (each for kernels in profiles.values() for each in kernels.launches)
        for kernel in (each for each in launches if each.kind in _PRODUCTS and each.precision):
            for node in (nodes[name] for name in kernel.nodes if name in nodes):
                wanted = min(floats, _BITS.get(str(node.precision), 32))
                if node.precision and not node.kept_wide and _BITS[str(kernel.precision)] > wanted:
                    widened[node.name] = str(kernel.precision)
    for (where, known), names in unfused.items() if asked.formats[0].bits < 32 else ():
        why = f"It needs 16 bits: try {asked}+fp16." if floats == 32 else known
        yield (
            f"{plural(len(names), 'attention')} did not fuse{where}, at {listing(names, 3)}. "
            f"{_BY_SIZE if where else why}"
        )
    if widened:
        yield (
            f"{plural(len(widened), 'product')} came out wider than was asked, in "
            f"{' or '.join(sorted(set(widened.values())))}: {listing(widened, 3)}."
        )


def _fuses(kernels: Kernels, attention: str) -> bool:
    return any(each.kind == "attention" and attention in each.nodes for each in kernels.launches)
