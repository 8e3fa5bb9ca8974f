"""Which entries of the cache expire, and which never do."""

import os
import time

import pytest

from gptcli.storage import cache


def folder_entry(kind, key, size, days_unused=0):
    entry = cache.built_once(kind, key, lambda into: (into / "a").write_bytes(bytes(size)), os.path.getsize)
    return aged(entry, days_unused)


def aged(path, days):
    os.utime(path, (0, time.time() - days * 86400))
    return path


@pytest.mark.parametrize("limit", [{"entries": 2}, {"size": 1100}])
def test_small_entries_make_way_for_newer_ones_and_large_ones_go_by_age(monkeypatch, limit):
    large, _, recent, _ = (
        folder_entry("stores", key, size, days)
        for key, (size, days) in enumerate([(2000, 29), (2000, 31), (500, 1), (500, 2)])
    )
    (own := large.with_name("mine")).mkdir()
    aged(own, 99)
    monkeypatch.setitem(cache.LIMITS, "stores", cache.CacheLimits(30, largest_counted=1000, **limit))
    new = folder_entry("stores", "new", 500)
    assert set(new.parent.iterdir()) == {large, recent, own, new}


@pytest.mark.parametrize(("kind", "lasts"), [("downloads", True), ("bases", True), ("checksums", False)])
def test_what_cannot_be_made_again_never_expires(kind, lasts):
    cache.remembered(kind, "old", lambda: b"value")
    old = aged(cache.entry_path(kind, "old"), 5000)
    assert (cache.read_value(old) == b"value") == lasts
    cache.remembered(kind, "new", lambda: b"value")
    assert old.exists() == lasts


def test_an_empty_value_is_remembered_too():
    assert cache.remembered("tokenizers", 1, bytes) == cache.remembered("tokenizers", 1, pytest.fail) == b""


def test_writing_a_value_removes_what_a_killed_writer_left():
    entry = cache.entry_path("timings", "key")
    (cache.private_folder("timings") / f"{entry.name}.0123456789abcdef.partial").touch()
    assert cache.remembered("timings", "key", lambda: b"value") == b"value"
    assert list(entry.parent.iterdir()) == [entry]
