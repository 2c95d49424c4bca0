import os

from clip_distill.eval import result_cache
from clip_distill.eval.result_cache import ResultCache


def test_the_least_recently_used_entry_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(result_cache, "_MAX_BYTES", 250)
    cache, value = ResultCache(tmp_path / "results", "CPU"), "x" * 100
    for key in ("read again", "unused"):
        cache.write_json(key, value)
    for path in cache.directory.glob("*.bin"):
        os.utime(path, (0, 0))
    cache.read_json("read again")
    cache.write_json("new", value)
    assert [cache.read_json(key) for key in ("read again", "unused", "new")] == [value, None, value]
