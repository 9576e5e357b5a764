"""The page is opened in headless Chromium, which prints the document after its script has run."""

import html
import os
import re
import shutil
import subprocess

import pytest
from click.testing import CliRunner

import trtsub
from tests.support import model
from trtsub.cli import main

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
HOSTILE = "</script><img src=x onerror=\"document.title='run'\">é"


def rendered(page, search=""):
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    command = [
        "chromium",
        "--headless",
        *quiet.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.parent / 'browser'}",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.check_output(
        [*command, "--dump-dom", f"{page.as_uri()}#{search}"],
        text=True,
        stderr=subprocess.DEVNULL,
        timeout=90,
    )
    return dom.partition('<script id="data"')[0]


def names_in(dom):
    return [html.unescape(name) for name in re.findall(r"<tr><td>(.*?)</td>", dom)]


def test_segments_timings_search_and_names_as_text(bundle, tmp_path):
    proto = model("(float[256] x) => (float[256] y) { a = Exp(x)  c = Cos(a)  y = Neg(c) }")
    proto.graph.node[1].name = HOSTILE
    trtsub.compile(proto, bundle, backend="openvino", cpu_ops="Cos", offload="all")
    page, timings = tmp_path / "report.html", tmp_path / "profile.json"
    timings.write_text(CliRunner().invoke(main, ["profile", str(bundle), "--json"]).stdout)
    assert (
        CliRunner()
        .invoke(main, ["explain", str(bundle), "--html", str(page), "--profile", str(timings)])
        .exit_code
        == 0
    )
    dom = rendered(page)
    assert re.findall(r'class="segment (\w+)"', dom) == ["engine", "cpu", "engine"]
    assert (dom.count("↓ 1.02 kB"), len(re.findall(r"\d ms", dom))) == (3, 3)
    assert names_in(dom) == [HOSTILE, "a", "y"]
    assert "<img" not in dom
    legend = dom.partition('id="legend"')[2].partition("</ul>")[0]
    assert re.findall(r'<rect class="(\w+)"', legend) == ["engine", "cpu"] and "<path" in legend
    assert names_in(rendered(page, "CPU_OPS%20cos")) == [HOSTILE]


def test_thousands_of_nodes_are_shown_a_page_at_a_time(tmp_path):
    body = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(6400))
    report = trtsub.explain(model(f"(float[1] t0) => (float[1] t6400) {{ {body} }}"), cpu_ops="Neg")
    (page := tmp_path / "report.html").write_text(report.to_html(), "utf-8")
    assert len(names_in(rendered(page))) == 200
    assert names_in(rendered(page, "t6400")) == ["t6400"]
