import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import llvmlite
import pytest

from firesteel.build import cache
from firesteel.ir.image import Image

KEY, OTHER = cache.key_of("one"), cache.key_of("other")


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "entries"


def test_what_is_stored_is_fetched_and_is_private(entries):
    assert cache.fetch(KEY) is None
    cache.store(KEY, b"data")
    assert cache.fetch(KEY) == b"data"
    assert [path.stat().st_mode & 0o077 for path in (entries.parent, entries, entries / KEY)] == [0, 0, 0]


def test_images_survive_packing():
    images = [Image(b"\n\0code", 2, ((8, "memset"),)), Image(b"", 0), Image(b"more", 1)]
    assert cache.unpack(cache.pack(images)) == images


def test_keys_tell_parts_apart():
    assert len({cache.key_of("ab", "c"), cache.key_of("a", "bc"), cache.key_of("abc"), cache.key_of("abc", "")}) == 4


def test_the_fingerprint_follows_the_source_and_not_its_place(tmp_path):
    for name, text in [("first", "x = 1"), ("same", "x = 1"), ("edited", "x = 2")]:
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner" / "module.py").write_text(text)
    first, same, edited = (cache.source_digest(str(tmp_path / name)) for name in ("first", "same", "edited"))
    assert first == same != edited


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x + b"\0", lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(entries, damage):
    cache.store(KEY, b"data")
    (entries / KEY).write_bytes(damage((entries / KEY).read_bytes()))
    assert cache.fetch(KEY) is None
    cache.store(KEY, b"data")
    assert cache.fetch(KEY) == b"data"


def test_an_entry_under_another_key_is_a_miss(entries):
    cache.store(KEY, b"data")
    (entries / KEY).rename(entries / OTHER)
    assert cache.fetch(OTHER) is None


def test_an_entry_that_someone_else_could_have_written_is_a_miss(entries, monkeypatch):
    cache.store(KEY, b"data")
    (entries / KEY).chmod(0o666)
    assert cache.fetch(KEY) is None
    cache.store(KEY, b"data")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.fetch(KEY) is None


def test_a_directory_that_cannot_be_made_only_loses_caching(entries):
    entries.parent.write_text("a file is in the way")
    cache.store(KEY, b"data")
    cache.clear()
    assert cache.fetch(KEY) is None and cache.usage().entries == 0


def test_a_failed_write_keeps_the_old_entry_and_leaves_nothing(entries, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.store(KEY, b"old")
    monkeypatch.setattr(os, "replace", full)
    cache.store(KEY, b"new")
    assert cache.fetch(KEY) == b"old" and os.listdir(entries) == [KEY]


def test_readers_never_see_half_of_a_write():
    values = [bytes([n]) * 100_000 for n in range(4)]

    def write_and_read(value):
        cache.store(KEY, value)
        return cache.fetch(KEY)

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(write_and_read, values * 25)) <= set(values)


def test_several_processes_write_read_and_evict_at_once(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "1")
    script = """if True:
        from firesteel.build import cache
        for turn in range(60):
            key, value = f"{turn % 20:064x}", bytes([turn % 20]) * 100_000
            cache.store(key, value)
            assert cache.fetch(key) in (value, None)
    """
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    kept = {number: cache.fetch(f"{number:064x}") for number in range(20)}
    assert 0 < sum(value == bytes([number]) * 100_000 for number, value in kept.items()) == cache.usage().entries < 20


@pytest.mark.parametrize("change", [(cache, "source_digest", lambda _: b"edited"), (llvmlite, "__version__", "0")])
def test_keys_change_with_the_source_and_with_llvm(monkeypatch, change):
    monkeypatch.setattr(cache, "_fingerprint", cache._fingerprint.__wrapped__)
    before = cache.key_of("one")
    monkeypatch.setattr(*change)
    assert cache.key_of("one") != before


def test_the_size_is_bounded_and_what_is_in_use_stays(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_MB", "1")
    cache.store(KEY, b"in use")
    for n in range(60):
        cache.store(cache.key_of(str(n)), bytes(60_000))
        os.utime(os.path.join(cache.directory(), "entries", cache.key_of(str(n))), (n, n))
        assert cache.usage().bytes <= 1 << 20
    assert cache.fetch(KEY) == b"in use" and cache.fetch(cache.key_of("0")) is None


def test_clearing_removes_entries_and_nothing_else(entries):
    cache.store(KEY, b"data")
    (entries / "notes.txt").write_text("mine")
    assert cache.usage().entries == 1
    cache.clear()
    assert os.listdir(entries) == ["notes.txt"]
