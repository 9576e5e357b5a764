import pytest

import trtsub
from tests.support import complaints, kernels


@pytest.fixture
def tune(bundle):
    """Compiles to one engine with no warning, checks its numbers, and returns its kernels."""

    def compile_and_verify(proto, feeds, precision="fp16", **options):
        shapes = {
            name: (feeds[0][name].shape, feeds[0][name].shape, feeds[-1][name].shape)
            for name in feeds[0]
        }
        report = trtsub.compile(
            proto,
            bundle,
            precision=precision,
            target="8.9",
            shapes=shapes,
            require_full=True,
            **options,
        )
        assert complaints(report) == []
        result = trtsub.verify(bundle, feeds)
        assert {each.status for each in result.outputs.values()} == {"passed"}, result
        assert not result.fallbacks
        return kernels(report)

    return compile_and_verify
