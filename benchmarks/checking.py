"""What the engine check costs on OpenVINO, and whether it takes a node from any public model."""

import statistics
import sys
import tempfile
from pathlib import Path

import trtsub
from benchmarks.compile_time import cold
from benchmarks.measure import hardware, show
from benchmarks.zoo import MODELS
from trtsub.report.text import flattened


def compared(name, bundle):
    model, reports = MODELS[name], []
    path, options = model.path(), model.options() | {"backend": "openvino", "cache_dir": False}

    def compile_with(check):
        report = trtsub.compile(path, bundle, offload="all", check=check, **options)
        reports.append(report.to_dict())

    without, checked = (cold(lambda check=check: compile_with(check)) for check in (False, True))
    engines = [each["checked"] for each in flattened(reports[1]["segments"]) if each["checked"]]
    wrong = sum(len(each["nodes"]) for each in reports[1]["cpu_reasons"] if each["kind"] == "wrong")
    fewest = min((each["requests"] for each in engines), default=0)
    counts = *(each["engines"] for each in reports), wrong, fewest
    row = name, *map(str, counts), f"{without:.1f}", f"{checked:.1f}", f"{checked / without:.2f}"
    print(*row, file=sys.stderr)
    return row


def main():
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        rows = [compared(name, Path(folder, "bundle")) for name in sys.argv[1:] or MODELS]
    heads = "Engines", "With the check", "Wrong nodes", "Fewest requests", "Seconds", "With it"
    show("The engine check (target: 2)", ("Model", *heads, "Ratio"), rows)
    print(f"The median with the check is {statistics.median(float(e[-2]) for e in rows):.1f} s.")


if __name__ == "__main__":
    main()
