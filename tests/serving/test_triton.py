"""Exported models in the real server. Their engines are OpenVINO's, and may not fall back."""

import importlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import trtsub
from tests.serving import triton_server
from tests.serving.test_export import export
from tests.support import assert_same, model, normal, reference

ODD = 'a "b" \\n\n} é 名'
TYPES = "bool", "float16", "double", "int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64"


def renamed(proto, old, new):
    for each in (*proto.graph.input, *proto.graph.output):
        each.name = new if each.name == old else each.name
    for node in proto.graph.node:
        for names in node.input, node.output:
            names[:] = [new if name == old else name for name in names]
    return proto


def plain_model():
    proto = model(
        f"""(float[N,4] x, float scale, float[4] bias, {", ".join(f"{t}[2] in_{t}" for t in TYPES)})
        => (float[N,4] y, float total, float[4,N] turned, int64[2,?] found, {", ".join(f"{t}[2] out_{t}" for t in TYPES)}) {{
            y = Mul(x, scale)  total = ReduceSum<keepdims=0>(y)  turned = Transpose(y)
            shifted = Add(x, bias)  positive = Relu(shifted)  found = NonZero(positive)
            {" ".join(f"out_{t} = Identity(in_{t})" for t in TYPES)}
        }}""",
        bias=np.zeros(4, np.float32),
    )
    return renamed(renamed(proto, "x", ODD), "y", f"{ODD} out")


PLAIN = plain_model()
ROWS = model(
    """(float[N,S] x, int64[N] ids) => (float[N,S] y, float[N] picked) {
        y = Neg(x)  picked = Gather(table, ids)
    }""",
    table=normal(16),
)


def plain_feed(rows):
    ports = (each for each in PLAIN.graph.input if each.name.startswith("in_"))
    typed = {p.name: helper.tensor_dtype_to_np_dtype(p.type.tensor_type.elem_type) for p in ports}
    feed = {name: np.array([0, 7], dtype) for name, dtype in typed.items()}
    return feed | {ODD: normal(rows, 4), "scale": np.array(2, np.float32)}


def ask(protocol, address, name, proto, feed):
    """Tensors of the least rank travel with one more axis."""
    api, utils = (importlib.import_module(f"tritonclient.{each}") for each in (protocol, "utils"))
    least, inputs = int(proto is ROWS), []
    for key, array in feed.items():
        array = array[..., None] if array.ndim == least else array
        inputs.append(api.InferInput(key, array.shape, utils.np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with api.InferenceServerClient(address) as client:
        try:
            result = client.infer(name, inputs)
        except utils.InferenceServerException as error:
            return error
    expected = [each[..., None] if each.ndim == least else each for each in reference(proto, feed)]
    assert_same([result.as_numpy(each.name) for each in proto.graph.output], expected, 1e-3)
    return None


def ask_together(protocol, address, feeds):
    with ThreadPoolExecutor(len(feeds)) as pool:
        return list(pool.map(lambda feed: ask(protocol, address, "rows", ROWS, feed), feeds))


@pytest.fixture
def repository(tmp_path, monkeypatch):
    if reason := triton_server.why_unavailable():
        pytest.skip(reason)
    monkeypatch.syspath_prepend(triton_server.FOLDER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {"backend": "openvino", "offload": "all", "check": False}
    on_cpu = ["NonZero", "Identity", "Add", "Relu", "Gather"]
    shapes = {ODD: ((0, 4), (2, 4), (4, 4))}
    trtsub.compile(PLAIN, "modèle 1.trtsub", shapes=shapes, cpu_ops=on_cpu, **options)
    shapes = {"x": ((1, 1), (4, 3), (8, 5)), "ids": ((1,), (4,), (8,))}
    trtsub.compile(ROWS, "rows", shapes=shapes, cpu_ops=on_cpu, **options)
    for line in "'modèle 1.trtsub' --name plain --instances 2", "rows --batch":
        assert export(f"{line} --triton repository --fallback error --threads 1").exit_code == 0
    # A batch now starts when it is full, and not when a race allows.
    config = tmp_path / "repository/rows/config.pbtxt"
    patient = "dynamic_batching { max_queue_delay_microseconds: 50000000 }"
    config.write_text(config.read_text().replace("dynamic_batching { }", patient))
    return tmp_path / "repository"


def test_engines_serve_and_batch_over_http_and_grpc(repository, tmp_path):
    feeds = [
        {"x": normal(rows, 3, seed=n), "ids": np.arange(rows) + n}
        for n, rows in enumerate((1, 2, 1, 3, 1))
    ]
    with_a_bad_one = [*feeds[:-1], feeds[-1] | {"ids": np.array([99])}]
    with triton_server.serving(repository, tmp_path / "log") as addresses:
        for protocol, address in zip(("http", "grpc"), addresses, strict=True):
            overridden = plain_feed(2) | {"bias": np.full(4, -100, np.float32)}
            for feed in plain_feed(1), plain_feed(3), plain_feed(0), overridden:
                assert ask(protocol, address, "plain", PLAIN, feed) is None
            refused = ask(protocol, address, "plain", PLAIN, plain_feed(5))
            assert "outside its range" in refused.message()

            assert ask_together(protocol, address, feeds) == [None] * 5
            *good, bad = ask_together(protocol, address, with_a_bad_one)
            assert good == [None] * 4
            assert "Gather" in bad.message()
            assert bad.status() in ("400", "StatusCode.INVALID_ARGUMENT")
        with importlib.import_module("tritonclient.http").InferenceServerClient(
            addresses[0]
        ) as client:
            (counted,) = client.get_inference_statistics("rows")["model_stats"]
    assert counted["execution_count"] == 4

    runs = {"plain": [], "rows": []}
    log = (tmp_path / "log").read_text()
    assert "Traceback" not in log
    for line in re.findall(r'".* served: .*', log):
        name, stats = re.split(r"_0_\d served: ", json.loads(line))
        engine = json.loads(stats)["engine_0"]
        assert engine["cpu_runs"] == 0
        runs[name].append(engine["engine_runs"])
    assert (len(runs["plain"]), sum(runs["plain"])) == (2, 2 * 4)
    # One run for five good requests, and one each for the four that came with a bad one.
    assert runs["rows"] == [2 * (1 + 4)]
