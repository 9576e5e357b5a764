"""python -m tests.fuzz --lane openvino --seeds 1000:2000 [--shrink]"""

import argparse
import signal
import sys
import time
from collections import Counter

from tests.fuzz.isolation import Trials
from tests.fuzz.shrinking import shrink
from tests.fuzz.trial import LANES, OUTCOMES


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--lane", choices=LANES, default="openvino")
    parser.add_argument("--seeds", type=seeds, default="0:100", help="START:STOP, or one seed")
    parser.add_argument("--shrink", action="store_true", help="print a small graph for each fault")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    results, start = [], time.monotonic()
    try:
        with Trials(options.lane) as trials:
            for seed in options.seeds:
                if (case := trials.generate(seed)) is None:
                    print(f"seed {seed}: no graph, since ONNX Runtime crashes on it", flush=True)
                    continue
                results.append(result := trials.run(case))
                if result.outcome != "ok":
                    print(f"seed {seed}: {result.outcome}: {result.detail}", flush=True)
                    if options.shrink:
                        show_shrunk(case, result, trials)
    except KeyboardInterrupt:
        print("Cut short.")
    print(summary(options.lane, results, time.monotonic() - start), flush=True)
    return any(result.outcome not in ("ok", "untranslated") for result in results)


def seeds(text):
    start, _, stop = text.partition(":")
    return range(int(start), int(stop or int(start) + 1))


def show_shrunk(case, result, trials):
    small = shrink(case, lambda candidate: trials.run(candidate).kind == result.kind)
    print(f"{small}\n{trials.run(small).detail}\n", flush=True)


def summary(lane, results, seconds):
    counts, total = Counter(result.outcome for result in results), max(len(results), 1)
    nodes, offloaded = sum(r.nodes for r in results), sum(r.offloaded for r in results)
    return "\n".join(
        [
            f"{lane}: {len(results)} seeds, {seconds / total:.2f} s each",
            *(f"  {name:13}{counts[name]:6}{counts[name] / total:8.1%}" for name in OUTCOMES),
            f"  {offloaded} of {nodes} nodes offloaded ({offloaded / max(nodes, 1):.1%})",
            f"  {sum(r.inconclusive > 0 for r in results)} ok seeds had an inconclusive output",
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
