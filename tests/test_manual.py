"""The manual's links lead somewhere, and the tutorial's commands print what it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    for name in re.findall(r"`([a-z_]+/[a-z_/.]*)`", text):
        assert (ROOT / name).exists() or (ROOT / "trtsub" / name).exists(), name


def in_words(text):
    """Its lines without their numbers, which differ a little between machines."""
    lines = (" ".join(re.sub(r"\d[\d.e-]*", "#", line).split()) for line in text.splitlines())
    return [line for line in lines if line not in ("", "...")]


def test_the_tutorial(tmp_path, no_gpu):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "HF_HUB_DISABLE_TELEMETRY": "1"}
    text, printed = (ROOT / "docs/tutorial.md").read_text("utf-8"), ""
    for file, kind, block in re.findall(
        r"(?:`(\w+\.py)`:\n\n)?```(\w*)\n(.*?)```", text, re.DOTALL
    ):
        if kind == "python":
            (tmp_path / file).write_text(block, "utf-8")
        elif kind == "sh":
            command = ["bash", "-ec", block]
            done = subprocess.run(
                command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
            )
            if done.returncode and block.startswith("hf download"):
                pytest.skip(f"the model cannot be downloaded here: {done.stderr[-200:]}")
            assert done.returncode == 0, done.stderr
            printed = done.stdout
        else:
            assert set(in_words(block)) <= set(in_words(printed)), printed
    assert "cat and kitten: 0.7" in printed
