import pytest

import trtsub
from tests.support import assert_same, reference, segments


@pytest.fixture(params=["tensorrt-rtx", "openvino"])
def serving(request, bundle, gpu):
    """Compiles to one engine, and checks each answer. Returns it, and how many fell back."""

    def compile_and_run(proto, feeds, **options):
        options |= {"backend": request.param, "require_full": True, "offload": "all"}
        report = trtsub.compile(proto, bundle, **options)
        gpu.know(bundle)
        with trtsub.load(bundle, fallback="silent") as session:
            for feed in feeds:
                assert_same(session.run(None, feed), reference(proto, feed))
        counts = session.stats()["engine_0"]
        assert counts["fallbacks"].keys() <= {"unsafe_values"}
        return segments(report)[0]["engine"], counts["cpu_runs"]

    return compile_and_run
