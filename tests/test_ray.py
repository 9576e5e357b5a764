"""A real local Ray, on loopback, which must try to reach nothing else."""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile

import numpy as np

import trtsub
from tests.support import model

PROGRAM = """if True:
    import json, sys, urllib.request
    import numpy as np, ray
    from ray import serve
    import trtsub.ray

    bundle, port, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    ray.init(num_cpus=6, num_gpus=0, include_dashboard=False, object_store_memory=10**8, _temp_dir=folder)
    found = {"address": ray.util.get_node_ip_address()}

    rows = ray.data.from_items([{"x": np.full(4, n, np.float32), "id": n} for n in range(64)])
    predicted = rows.map_batches(
        trtsub.ray.Predictor, fn_constructor_args=[bundle], fn_constructor_kwargs={"fallback": "error"},
        batch_size=8, compute=ray.data.ActorPoolStrategy(size=2),
    )
    found["data"] = sorted((row["id"], float(row["y"][0])) for row in predicted.take_all())

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    handle = serve.run(
        trtsub.ray.deployment(bundle, num_replicas=2, max_batch_size=8, batch_wait_seconds=0.5, load_options={"fallback": "error"})
    )
    answers = [handle.remote({"x": np.full((1, 4), n, np.float32)}) for n in range(24)]
    bad = handle.remote({"x": np.zeros((1, 5), np.float32)})
    found["serve"] = [each.result()["y"].tolist() for each in answers]
    try:
        bad.result()
    except trtsub.RequestError as error:
        found["bad"] = str(error)
    found["runs"] = max(handle.stats.remote().result()["engine_0"]["engine_runs"] for _ in range(8))
    found["replicas"] = serve.status().applications["default"].deployments["trtsub"].replica_states["RUNNING"]
    body = json.dumps({"x": [[1, 2, 3, 4]]}).encode()
    found["http"] = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/", body))
    alone = serve.run(trtsub.ray.deployment(bundle), name="alone", route_prefix=None)
    for answer in [alone.remote({"x": np.ones((1, 4), np.float32)}) for _ in range(8)]:
        answer.result()
    found["unjoined"] = alone.stats.remote().result()["engine_0"]["engine_runs"]
    serve.shutdown()
    ray.shutdown()
    open(folder + "/found.json", "w").write(json.dumps(found))"""


def test_serve_and_data_with_two_replicas(bundle, tmp_path):
    proto = model("(float[N,4] x) => (float[N,4] y) { y = Neg(x) }")
    trtsub.compile(proto, bundle, backend="openvino", shapes={"x": ((1, 4), (4, 4), (8, 4))})
    # Ray asks the clouds' metadata services where it runs, unless it finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Ray's sockets need a short path. Any HTTP request for elsewhere would land on the trap.
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as trap:
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        environment = os.environ | {
            "HOME": str(tmp_path),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ADDRESS": "local",
            **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), proxy),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,localhost"),
        }
        subprocess.run(
            [sys.executable, "-c", PROGRAM, bundle, str(port), folder],
            env=environment,
            check=True,
            timeout=400,
        )
        with open(f"{folder}/found.json") as file:  # noqa: PTH123
            found = json.load(file)
        assert select.select([trap], [], [], 0)[0] == []
    assert (found["address"], found["replicas"]) == ("127.0.0.1", 2)
    assert found["data"] == [[n, -n] for n in range(64)]
    assert found["serve"] == [np.full((1, 4), -n).tolist() for n in range(24)]
    assert 0 < found["runs"] < 12
    assert found["unjoined"] == 8
    assert "must have [N, 4]" in found["bad"]
    assert found["http"] == {"y": [[-1, -2, -3, -4]]}
