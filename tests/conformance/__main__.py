"""Runs every node test, and rewrites docs/operators.md from the results."""

import multiprocessing
import re
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import onnxruntime

from tests.conformance.cases import all_cases, check
from trtsub.converters.library import built_in, standard_forms
from trtsub.converters.quantization.dynamic_quantization import DynamicQuantization

LEAST_OFFLOADED = 1174
LEAST_PARSED_SHARE = 0.9
PAGE = """# Operators

`make conformance` writes this page, from the node tests of onnx {onnx} on TensorRT-RTX {rtx}. Each
test is compiled with its own inputs as the samples. The bundle must give the expected values, and so
must the ONNX of its engines, run on ONNX Runtime, and the networks that NVIDIA's parser makes of that
ONNX, computed layer by layer as TensorRT documents them. No plan is run.

ONNX Runtime {ort} passes {runnable} of the {total} tests. trtsub passes {passed} of those, and
offloads {offloaded} wholly. Of the {with_engines} that it offloads wholly or in part, {parsed} are
confirmed on the parsed networks.

## ONNX ops

Each figure counts the tests of that op alone. Many feed an op's axes or sizes as inputs, which
TensorRT needs as constants, and which real models store as constants.

| Op | Native | Converted | CPU | Converters | The most common reason for the CPU |
|---|---|---|---|---|---|
{rows}

## ONNX Runtime's ops

| Op | Converter |
|---|---|
{extras}
"""


def operator_rows(results):
    by_op = defaultdict(list)
    for result in results:
        if len(result.ops) == 1:
            by_op[result.ops[0]].append(result)
    for op, found in sorted(by_op.items()):
        kinds = Counter("cpu" if each.reasons else bool(each.converters) for each in found)
        converters = sorted({name for each in found if each.offloaded for name in each.converters})
        reasons = Counter(each.reasons[0] for each in found if each.reasons).most_common(1)
        reason = re.sub(r"[|<>`*]", "", reasons[0][0]) if reasons else ""
        reason = reason if len(reason) <= 160 else f"{reason[:157]}..."
        counts = " | ".join(str(kinds[kind] or "") for kind in (False, True, "cpu"))
        yield f"| {op} | {counts} | {', '.join(converters)} | {reason} |"


def main(wanted):
    names = [name for name in all_cases() if not wanted or any(re.search(w, name) for w in wanted)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = [each for each in pool.map(check, names, chunksize=8) if each]
    failed = [each for each in results if each.failure]
    offloaded = sum(each.offloaded and not each.failure for each in results)
    with_engines = sum(each.has_engines for each in results)
    parsed = sum(each.parsed for each in results)
    for each in results if wanted else failed:
        print(each.name, each.failure or each.reasons[:1] or "offloaded")
    print(
        f"{len(results) - len(failed)} of {len(results)} pass, and {offloaded} are wholly offloaded."
    )
    print(f"{parsed} of the {with_engines} with engines are confirmed on the parsed networks.")
    if not wanted:
        extras = sorted(
            (op, type(c).__name__)
            for c in [DynamicQuantization(), *built_in(), *standard_forms()]
            for op in c.ops
            if "::" in op
        )
        page = PAGE.format(
            onnx=version("onnx"),
            rtx=version("tensorrt-rtx"),
            ort=onnxruntime.__version__,
            total=len(names),
            runnable=len(results),
            passed=len(results) - len(failed),
            offloaded=offloaded,
            with_engines=with_engines,
            parsed=parsed,
            rows="\n".join(operator_rows(results)),
            extras="\n".join(f"| {op} | {converter} |" for op, converter in extras),
        )
        (Path(__file__).parents[2] / "docs" / "operators.md").write_text(page)
    too_few = offloaded < LEAST_OFFLOADED or parsed < LEAST_PARSED_SHARE * with_engines
    return bool(failed) or (not wanted and too_few)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
