import json
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from click.testing import CliRunner

import trtsub
from tests.support import layout, model, normal
from trtsub.backends.worker import Worker
from trtsub.cli import main
from trtsub.store import Store

SHAPES = {"x": ((1, 32), (2, 32), (4, 32))}


def chain(first=0, last=1, alpha=0.1):
    return model(
        f"""(float[N,32] x) => (float[N,32] y, int64[2,K] at) {{
            a = MatMul(x, v)  c = Cos(a)  m = MatMul(c, w)  y = LeakyRelu<alpha = {alpha}>(m)  at = NonZero(c) }}""",
        v=normal(32, 32, seed=first),
        w=normal(32, 32, seed=last),
    )


@pytest.fixture
def jobs(monkeypatch, bundle):
    """Compiles, and returns the jobs that reached the builder."""
    seen, attempt = [], Worker.attempt
    monkeypatch.setattr(Worker, "attempt", lambda self, job: seen.append(job) or attempt(self, job))

    def run(proto, **options):
        seen.clear()
        report = trtsub.compile(
            proto, bundle, **{"shapes": SHAPES, "cpu_ops": "Cos", "offload": "all"} | options
        )
        assert layout(report) == ["engine: a", "cpu: c at", "engine: m y"]
        return [job for job in seen if b"Relu" not in job.model or b"Leaky" in job.model]

    return run


def builds(jobs):
    return sum(job.plan is not None for job in jobs)


def test_a_second_compile_calls_no_builder(jobs, bundle):
    assert builds(jobs(chain())) == 2
    plan = (bundle / "engine_1.plan").read_bytes()
    assert jobs(chain()) == []
    assert (bundle / "engine_1.plan").read_bytes() == plan
    assert builds(jobs(chain(), cache_dir=False)) == 2


@pytest.mark.parametrize(
    ("proto", "options", "rebuilt"),
    [
        (chain(first=5), {}, 1),
        (chain(alpha=0.2), {}, 1),
        (chain(), {"shapes": {"x": ((1, 32), (3, 32), (4, 32))}}, 2),
        (chain(), {"precision": "tf32"}, 2),
        (chain(), {"optimization_level": 1}, 2),
        (chain(), {"target": "8.6", "backend": "tensorrt-rtx"}, 2),
    ],
)
def test_a_change_rebuilds_just_what_it_affects(proto, options, rebuilt, jobs):
    jobs(chain())
    assert builds(jobs(proto, **options)) == rebuilt


def test_external_data_counts_by_its_bytes(jobs, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(chain(), path, save_as_external_data=True, location="m.data")
    jobs(path)
    with (tmp_path / "m.data").open("r+b") as data:
        data.write(b"\0\0\0\0")
    assert builds(jobs(path)) == 1


def test_a_damaged_entry_is_a_miss_and_clear_spares_other_files(jobs, tmp_path, bundle):
    folder = tmp_path / "cache"
    jobs(chain(), cache_dir=folder)
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert builds(jobs(chain(), cache_dir=folder)) == 2
    (folder / "notes.entry").write_text("mine")
    shown, cleared = (
        json.loads(
            CliRunner()
            .invoke(main, ["cache", *action, "--cache-dir", str(folder), "--json"])
            .stdout
        )
        for action in ([], ["clear"])
    )
    assert (shown["entries"] > 4, cleared["entries"], [each.name for each in folder.iterdir()]) == (
        True,
        0,
        ["notes.entry"],
    )


def test_the_store_is_bounded_and_never_gives_half_an_entry(tmp_path):
    store = Store(tmp_path, most_bytes=250_000)

    def churn(number):
        key = Store.key(number % 5)
        store.write(key, bytes([number]) * 100_000)
        store.trim()
        return store.read(key)

    with ThreadPoolExecutor(8) as pool:
        found = list(filter(None, pool.map(churn, range(200))))
    assert {(len(each), len(set(each))) for each in found} == {(100_000, 1)}
    store.trim()
    assert len(store.entries()) == 2
