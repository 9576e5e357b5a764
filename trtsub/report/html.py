"""The report, as one page that needs nothing else."""

import json
from collections import defaultdict
from importlib.resources import files
from typing import Any

from trtsub.errors import OptionError
from trtsub.report.text import Json, flattened, headline, titled_kernels


def render_page(report: Json, profile: Json | None) -> str:
    segments = list(flattened(report["segments"]))
    unused = dict.fromkeys(("bodies", "kernels", "kernels_by_profile"))
    data = {
        "summary": headline(report),
        "segments": [segment | unused for segment in segments],
        "engines": [each for segment in segments for each in titled_kernels(segment)],
        "tensors": report["tensors"],
        "flops": report["flops"],
        "times": {} if profile is None else _times(profile, {each["name"] for each in segments}),
    }
    # With no "<", no name can end the script element.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (files(__package__) / "page.html").read_text("utf-8").replace("DATA", embedded, 1)


def _times(profile: Json, names: set[Any]) -> dict[str, str]:
    times = defaultdict(list)
    try:
        for segment in profile["steps"]:
            fell_back = " (fallback)" * segment["served_by"].startswith("fallback")
            times[segment["name"]].append(f"{segment['total_ms']:.2f} ms{fell_back}")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise OptionError("The profile is not what `trtsub profile --json` prints.") from error
    if not times.keys() <= names:
        raise OptionError(f"The profile is of another bundle: it has {min(times.keys() - names)}.")
    return {name: ", ".join(each) for name, each in times.items()}
