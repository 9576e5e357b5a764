import pytest

import trtsub
from tests.network import parsed_session
from tests.support import assert_same, cpu_reasons, random_feed, reference, segments


@pytest.fixture
def answered(bundle):
    """Compiles, and checks the numbers: on NVIDIA's parsed network, unless OpenVINO can run."""

    def compile_and_check(proto, feeds=None, backend="tensorrt-rtx", within=1e-4, **options):
        report = trtsub.compile(
            proto, bundle, backend=backend, offload="all", check=False, cache_dir=False, **options
        )
        is_run = backend == "openvino"
        with trtsub.load(bundle, fallback="error") if is_run else parsed_session(bundle) as session:
            for feed in feeds or [random_feed(proto)]:
                assert_same(session.run(None, feed), reference(proto, feed), within)
        return report

    return compile_and_check


@pytest.fixture
def converted(answered):
    """As `answered`, and it must be one engine, with `converter` on each node of type `op`."""

    def compile_and_check(proto, op, converter, *args, **options):
        report = answered(proto, *args, **options)
        assert cpu_reasons(report) == {}
        (engine,) = segments(report)
        by_name = {node["name"]: node["converters"] for node in engine["nodes"]}
        names = [node.name for node in proto.graph.node if node.op_type == op]
        assert names and all(converter in by_name[name] for name in names)
        return report

    return compile_and_check
