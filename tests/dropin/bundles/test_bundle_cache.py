"""What the cache holds for a drop-in session, and what it is keyed by."""

import onnx
import pytest
from click.testing import CliRunner

import trtsub
from tests.dropin.test_session import served
from tests.support import model, normal
from trtsub.cli import main
from trtsub.dropin.bundles import bundle_cache
from trtsub.dropin.model_source import ModelSource
from trtsub.store import Store


@pytest.mark.parametrize("is_external", [False, True])
def test_it_holds_the_weights_once_and_no_lock(is_external, tmp_path):
    text = "(float[1,512] x) => (y) { p = MatMul(x, a)  c = Cos(p)  y = MatMul(c, b) }"
    proto, cache = model(text, a=normal(512, 512) / 20, b=normal(512, 512, seed=1)), tmp_path / "c"
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=is_external)
    options = {"backend": "openvino", "cache_dir": cache, "cpu_ops": "Cos", "offload": "all"}
    for wait in True, False:
        with trtsub.InferenceSession(tmp_path / "m.onnx", wait=wait, **options) as session:
            session.run(None, {"x": normal(1, 512)})
            assert served(session) == (1, 0)
    assert sum(each.stat().st_size for each in cache.rglob("*")) < 1.1 * 2 * 4 * 512**2
    assert not list(cache.glob("*.lock"))
    Store(cache).clear()
    assert not list(cache.iterdir())


def test_its_key_has_the_cpu_and_the_installed_plugins(tmp_path, monkeypatch):
    def key():
        source = ModelSource.of(b"model", None, None)
        return bundle_cache.BundleCache.of(Store(tmp_path), source, {}, "").stem

    keys = [key()]
    monkeypatch.setitem(bundle_cache.__cpu_features__, "ANOTHER", True)
    keys.append(key())
    point = trtsub.options.readers.EntryPoint("mine", "my_rules:Mine", "trtsub.tellers")
    monkeypatch.setattr(bundle_cache, "installed_plugins", lambda: [point])
    monkeypatch.syspath_prepend(tmp_path)
    for text in "one = 1", "two = 2":
        (tmp_path / "my_rules.py").write_text(text)
        keys.append(key())
    assert len(set(keys)) == 4


def test_an_entry_above_the_limit_that_was_set_evicts_no_other(tmp_path):
    done = CliRunner().invoke(main, ["cache", "--cache-dir", str(tmp_path), "--limit", "10 kB"])
    assert "of 10.2 kB" in done.output
    store = Store(tmp_path)
    for number, size in enumerate([100, 100, 20_000]):
        store.write(Store.key(number), bytes(size))
    store.trim()
    assert [bool(store.read(Store.key(n))) for n in range(3)] == [True, True, False]
