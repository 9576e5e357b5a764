import shutil
import subprocess
import sys

import numpy as np
import pytest

import trtsub
from examples.custom_op import SoftClip, SoftClipTeller
from tests.converters.test_conversions import DETERMINANT, SmallDet
from tests.support import assert_same, layout, model, normal

FEED = {"x": normal(2, 2)}
# It has no ops of its own. It only shows who loaded it.
LIBRARY = """
#include <stdio.h>
#include <unistd.h>
__attribute__((constructor)) static void loaded(void) {
    FILE *log = fopen(LOG, "a"); fprintf(log, "%d\\n", getpid()); fclose(log);
}
void *RegisterCustomOps(void *options, const void *api) { return 0; }
"""


def clipper(limit):
    return model(
        f"(float[2,2] x) => (float[2,2] y) {{ c = custom.SoftClip<limit = {limit}>(x)  y = Neg(c) }}"
    )


class Clipper(SoftClip):
    ops = ("custom::SoftClip",)


@pytest.mark.parametrize(
    ("limit", "placed"), [(2.0, ["engine: c y"]), (5000.0, ["cpu: c", "engine: y"])]
)
def test_an_op_that_only_a_converter_knows_runs_on_either_side(limit, placed, bundle, gpu):
    report = trtsub.compile(
        clipper(limit), bundle, tellers=[SoftClipTeller()], converters=[Clipper()], offload="all"
    )
    assert layout(report) == placed
    assert "use its converter's form" in report.to_dict()["warnings"][0]
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, FEED), [-limit * np.tanh(FEED["x"] / np.float32(limit))])


def test_the_check_passes_a_right_converter():
    assert layout(trtsub.check_converter(SmallDet(), model(DETERMINANT), [FEED])) == ["engine: e y"]


def test_the_check_fails_a_wrong_an_unused_and_an_unbuildable_converter():
    def converter(op, make):
        return type(
            "Mine",
            (trtsub.Converter,),
            {"ops": [op], "convert": lambda _, n, g: make(n.inputs[0], g)},
        )()

    for wrong, cause in [
        (converter("Det", lambda x, g: g.op("ReduceMax", x, keepdims=0)), "changes the output 'y'"),
        (converter("Det", lambda x, g: g.op("Det", g.op("Transpose", x))), "refused too"),
    ]:
        with pytest.raises(trtsub.CompileError, match=cause):
            trtsub.check_converter(wrong, model(DETERMINANT), [FEED])
    with pytest.raises(trtsub.CompileError, match="converted no node"):
        trtsub.check_converter(
            SmallDet(), model("(float[2,2] x) => (float[2,2] y) { y = Neg(x) }"), [FEED]
        )


def test_the_check_does_not_compare_a_converter_with_itself():
    with pytest.raises(trtsub.OptionError, match="nothing to compare"):
        trtsub.check_converter(Clipper(), clipper(2.0), [FEED])


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("option", ["op_libraries", "plugin_libraries"])
def test_a_library_is_loaded_only_where_it_is_named(option, bundle, tmp_path):
    log, library = tmp_path / "log", tmp_path / "libmine.so"
    build = ["cc", "-shared", "-fPIC", f'-DLOG="{log}"', "-o", library, "-xc", "-"]
    subprocess.run(build, input=LIBRARY.encode(), check=True)
    trtsub.compile(model(DETERMINANT), bundle, offload="all", **{option: [library]})
    assert log.read_text()
    assert b"libmine" not in (bundle / "manifest.json").read_bytes()

    def loads_it(named):
        log.unlink(missing_ok=True)
        program = f"""if True:
            import pytest, trtsub, tests.standin
            tests.standin.install(pytest.MonkeyPatch()).know({str(bundle)!r})
            trtsub.load({str(bundle)!r}, {option}={named!r}).close()"""
        subprocess.run([sys.executable, "-c", program], check=True)
        return log.exists()

    assert (loads_it([]), loads_it([str(library)])) == (False, True)
