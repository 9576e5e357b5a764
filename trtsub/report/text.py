"""The report, for a terminal."""

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from trtsub.errors import listing
from trtsub.report.layout import amount, lines_of, plural, share, table

Json = dict[str, Any]
_MOST_RAISED = 20
_CHECKS = {
    "engine": "ran, and matched ONNX Runtime on {}.",
    "parser": "not run. The parser gives the outputs their right types and ranks.",
    None: "not checked.",
}
_PLACEMENTS = {
    "estimated": "Engines were kept where an estimate, not a measurement, says that they pay.",
    "measured": "Engines were timed against their CPU nodes on this machine, and the faster kept.",
}


def render(report: Json) -> str:
    sections = (
        _summary,
        _segments,
        _kernels,
        _cache,
        _checked,
        _cpu_nodes,
        _splits,
        _converted,
        _accuracy,
        _ranges,
        _warnings,
    )
    blocks = [list(section(report)) for section in sections]
    return "\n\n".join(lines_of(block) for block in blocks if block)


def headline(report: Json) -> str:
    return lines_of(
        [*_summary(report), *itertools.islice(_accuracy(report), 1), *_warnings(report)]
    )


def flattened(segments: Sequence[Json], depth: int = 0, body: str = "") -> Iterator[Json]:
    """Each segment, followed by those in its bodies, with its depth and its body's name."""
    for segment in segments:
        yield segment | {"depth": depth, "body": body}
        for key, inner in segment["bodies"].items():
            yield from flattened(inner, depth + 1, key)


def titled_kernels(segment: Json) -> list[tuple[str, Json]]:
    name, profiles = segment["name"], segment["kernels_by_profile"]
    if profiles:
        return [(f"{name} ({label})", kernels) for label, kernels in profiles.items()]
    return [(name, segment["kernels"])] if segment["kernels"] else []


def _summary(report: Json) -> Iterator[str]:
    yield (
        f"{report['backend']} {report['backend_version']}, {report['precision']}, "
        f"for {', '.join(report['target'])}"
    )
    has_cases = len(report["profiles"]) > 1 or any(e["bodies"] for e in report["segments"])
    worst = ", in the worst branch and profile" * (has_cases and report["offloaded_flops"] < 1)
    yield (
        f"{plural(report['engines'], 'engine')}, with {share(report['offloaded_nodes'])} of "
        f"{plural(report['nodes'], 'node')} and {share(report['offloaded_flops'])} of an estimated "
        f"{amount(report['flops'], 'FLOP')}{worst}."
    )
    if work := report["work_by_precision"]:
        parts = (f"{share(part)} {'on the CPU' if n == 'cpu' else n}" for n, part in work.items())
        yield f"Conv and MatMul work: {', '.join(parts)}."
    yield from (f"Warning: {alert}" for alert in report["alerts"])
    if report["placement"] in _PLACEMENTS:
        yield _PLACEMENTS[report["placement"]]
    if report["provisional"]:
        yield "Provisional: parsed, but not built. The builder may refuse more; --build asks it."


def _segments(report: Json) -> list[str]:
    rows: list[Sequence[object]] = [("Segment", "Nodes", "FLOPs", "In", "Out", "Most work")]
    for segment in flattened(report["segments"]):
        work: Counter[str] = Counter()
        for node in segment["nodes"]:
            work[node["op"]] += node["flops"]
        label = f"{segment['body']}: {segment['name']}" if segment["body"] else segment["name"]
        rows.append(
            (
                "  " * segment["depth"] + label,
                len(segment["nodes"]),
                share(segment["flops"] / (report["flops"] or 1)),
                amount(segment["input_bytes"], "B"),
                amount(segment["output_bytes"], "B"),
                ", ".join(op for op, _ in work.most_common(3)) or "(constants)",
            )
        )
    return table(rows, left=(0, 5))


def _kernels(report: Json) -> list[str]:
    rows = []
    for segment in flattened(report["segments"]):
        for title, kernels in titled_kernels(segment):
            fused = kernels["fused_attention"]
            attention = f"{fused} of {max(fused, len(segment['engine']['attention']))}"
            scratch = amount(kernels["scratch_bytes"], "B")
            rows.append((title, kernels["count"], attention, scratch))
    return table([("Engine", "Kernels", "Fused attention", "Scratch"), *rows]) if rows else []


def _cache(report: Json) -> Iterator[str]:
    if held := report["held_inputs"]:
        yield f"A sequence holds these from its first step, as the encoder's: {listing(held, 4)}."
    if states := report["state_inputs"]:
        yield f"A sequence carries these as states, which start at zero: {listing(states, 4)}."
    for segment in flattened(report["segments"]):
        if not (cache := segment["engine"] and segment["engine"]["cache"]):
            continue
        capacity = f"with a capacity of {cache['room']} tokens (the context, rounded up)"
        size = capacity if cache["room"] else "as its own state"
        yield f"{segment['name']} keeps the {len(cache['caches'])} caches in place, {size}."
        yield (
            f"For each step, {plural(cache['host_nodes'], 'node')} on the host make its masks and "
            "positions."
        )
        if size_of_one := cache["sequence_bytes"]:
            most = "" if cache["room"] else "up to "
            yield f"The caches of a sequence take {most}{amount(size_of_one, 'B')}, for each row."
        if why := report["why_sequences_run_apart"]:
            yield f"In run_batch, each sequence takes a run of its own, since {why}."
        if cache["room"] and not cache["by_lengths"]:
            yield "Its attention takes a mask, so a short sequence reads the whole capacity too."
        if cache["plan_bytes"] and cache["room"] and len(segment["engine"]["profiles"]) > 1:
            plan, weights = (amount(cache[key], "B") for key in ("plan_bytes", "weight_bytes"))
            yield (
                f"Its plan is {plan}, for {weights} of weights. The profile that is pinned to one "
                "token can take a second copy of weights, and each profile has its own kernels."
            )


def _checked(report: Json) -> Iterator[str]:
    alike = defaultdict(list)
    for segment in flattened(report["segments"]):
        if checked := segment["checked"]:
            how = _CHECKS[checked["by"]].format(plural(checked["requests"], "request"))
            alike[f"{how} {checked['note']}".strip()].append(segment["name"])
    yield from (f"{listing(names, 4)}: {how}" for how, names in alike.items())


def kernel_list(report: Json) -> str:
    lines = []
    for segment in flattened(report["segments"]):
        for title, kernels in titled_kernels(segment):
            lines += ["", f"Kernels of {title}, in order. A count is not a time."]
            for number, each in enumerate(kernels["list"], 1):
                lines.append(
                    f"{number:5}  {each['kind']:11}  {each['precision'] or '':4}  {each['name']}"
                )
                lines += [f"{'':28}{', '.join(each['nodes'])}"] if each["nodes"] else []
    none = "No kernels are known: TensorRT tells them as it builds an engine."
    return lines_of(lines or ["", none])


def _cpu_nodes(report: Json) -> Iterator[str]:
    if report["cpu_reasons"]:
        yield "On the CPU"
    for group in report["cpu_reasons"]:
        ops = Counter(node["op"] for node in group["nodes"])
        counted = listing((f"{count} {op}" for op, count in ops.most_common()), 5)
        yield f"  {counted}: {group['reason']}"
        yield f"    {listing((node['name'] for node in group['nodes']), 3)}"


def _splits(report: Json) -> Iterator[str]:
    engines = [each for each in flattened(report["segments"]) if each["engine"]]
    causes = [
        (e["name"], e["engine"]["split_cause"]) for e in engines if e["engine"]["split_cause"]
    ]
    if causes:
        yield "Split off from the engine before"
    yield from (f"  {name}: {cause}" for name, cause in causes)


def _converted(report: Json) -> Iterator[str]:
    nodes = (node for segment in flattened(report["segments"]) for node in segment["nodes"])
    counts = Counter(name for node in nodes for name in node["converters"])
    if counts:
        yield "Converted"
    for name, count in counts.most_common():
        caveat = f". Not exact: {report['inexact'][name]}" if name in report["inexact"] else ""
        yield f"  {name}: {plural(count, 'node')}{caveat}"


def _accuracy(report: Json) -> Iterator[str]:
    if found := report["accuracy"]:
        by = {"simulation": "a simulation on the CPU, and no engine"}.get(found["checked_by"])
        where = f" in '{found['output']}'" if found["output"] else ""
        metric = " as the logits' mean KL divergence," if report["is_judged_by_logits"] else ""
        where = metric or " by the metric" if found["by_metric"] else where
        requests = plural(found["samples"], "made-up request" if found["made_up"] else "sample")
        limits = f"a tolerance of {found['tolerance']:g}"
        if found["whole_error"]:
            limits = (
                f"a limit of {found['tolerance']:.2g} in the worst row or channel, which follows "
                f"the model. The whole output has {found['whole_error']:.2g}, for a tolerance of "
                f"{found['whole_tolerance']:g}"
            )
        yield (
            f"Error {found['error']:.2g}{where} on {requests}, for {limits}. "
            f"Checked by {by or 'the ' + found['checked_by']}."
            + " Give samples, to check it on values like your own."
            * found["made_up"]
        )
        if found["has_fp32_sums"]:
            yield "The products in fp16 sum in fp32, which halves their peak rate on GeForce cards."
        if found["price"]:
            yield from _price(found["price"], found["made_up"])
        if found["raised"]:
            yield "Raised to a wider precision, each with what follows it up to the next layer"
        yield from (f"  {name}" for name in found["raised"][:_MOST_RAISED])
        if (more := len(found["raised"]) - _MOST_RAISED) > 0:
            yield f"  and {more} more, which the JSON report lists"


def _price(price: Json, is_made_up: bool) -> Iterator[str]:
    unraised, *_, chosen = price["trade_offs"]
    where = f"in '{unraised['output']}'" if unraised["output"] else "by the metric"
    costs = [f"an estimated {amount(chosen['extra_bytes'], 'B')} more to move"]
    for key, word in ("extra_kernels", "more kernel"), ("lost_attention", "fused attention"):
        costs += [plural(price[key], word)] if (price[key] or 0) > 0 else []
    whole = f", and {unraised['whole_error']:.2g} as a whole" if unraised["whole_error"] else ""
    yield (
        f"With nothing raised, the error {where} is {_error(unraised)}{whole}. "
        f"Raising {plural(chosen['raised'], 'layer')} costs {listing(costs)}."
    )
    rows = [
        (
            "",
            each["raised"],
            _error(each),
            amount(each["extra_bytes"], "B"),
            f"{each['extra_time']:.0%}",
        )
        for each in price["trade_offs"]
    ]
    yield from table([("", "Raised", "Error", "More bytes", "More time, estimated"), *rows])
    yield (
        "For a faster row, give a tolerance above its error, or a metric that fits the task."
        + " Without samples the guard raises layers for a margin, so allow up to twice the error."
        * is_made_up
    )


def _error(trade_off: Json) -> str:
    return "infinite" if trade_off["error"] == sys.float_info.max else f"{trade_off['error']:.2g}"


def _ranges(report: Json) -> Iterator[str]:
    engines = [each["engine"] for each in flattened(report["segments"]) if each["engine"]]
    if not report["profiles"]:
        yield from _range_table("Ranges", report["ranges"], engines)
    for label, given in report["profiles"].items():
        own = [each["profiles"][label] for each in engines if label in each["profiles"]]
        yield from _range_table(f"Profile {label}", given, own)


def _range_table(title: str, given: Sequence[Json], engines: Sequence[Json]) -> list[str]:
    found = {(e["name"], e["kind"]): (e["points"], e["source"]) for e in given}
    for engine in engines:
        for kind, key in (("shape", "shapes"), ("values", "values")):
            for name, points in engine[key].items():
                if kind == "values" or points[0] != points[2]:
                    found.setdefault((name, kind), (points, "derived"))
    sharing = defaultdict(list)
    for (name, kind), (points, source) in found.items():
        sizes = ("x".join(map(str, point)) for point in points)
        sharing[*sizes, kind, source].append(name)
    rows = [
        ("", *row, listing(names, 1 if row[-1] == "derived" else 4))
        for row, names in sharing.items()
    ]
    header = title, "min", "opt", "max", "of", "from", "for"
    return table([header, *rows], left=(0, 4, 5, 6)) if rows else []


def _warnings(report: Json) -> list[str]:
    return [
        f"Warning: {warning}" for warning in report["warnings"] if warning not in report["alerts"]
    ]
