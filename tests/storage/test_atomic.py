import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gptcli.storage.atomic import AlreadyExists, atomically, write_text


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("hard_links", [True, False])
def test_of_two_writers_of_a_new_file_one_wins_whole_and_one_is_refused(hard_links, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EPERM, "no hard links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", unsupported)
    out = Path("out")
    with pytest.raises(AlreadyExists, match="out exists already"), atomically(out) as slow:
        slow.write_text("slow")
        with atomically(out) as fast:
            fast.write_text("fast")
        assert slow.read_text() == "slow"
    assert (out.read_text(), names()) == ("fast", ["out"])


def test_of_two_writers_of_a_folder_one_wins_whole_and_one_is_refused():
    out = Path("out")
    with pytest.raises(AlreadyExists), atomically(out) as slow:
        slow.mkdir()
        (slow / "a").touch()
        with atomically(out) as fast:
            fast.mkdir()
            (fast / "b").touch()
        (slow / "c").touch()
    assert (list(out.iterdir()), names()) == ([out / "b"], ["out"])


@pytest.mark.parametrize("existed", [True, False])
def test_a_writer_may_replace_the_file_that_it_found_but_not_a_newer_one(existed):
    out = Path("out")
    if existed:
        out.write_text("old")
    with pytest.raises(AlreadyExists), atomically(out) as slow:
        slow.write_text("slow")
        write_text(out, "fast")
    assert (out.read_text(), names()) == ("fast", ["out"])


def test_the_next_write_removes_what_a_killed_one_left():
    killed = """
import os, pathlib, gptcli.storage.atomic
with gptcli.storage.atomic.atomically(pathlib.Path("out")) as partial:
    partial.write_text("half")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
    assert len(names()) == 1 and names() != ["out"]
    write_text(Path("out"), "whole")
    assert names() == ["out"]


def test_a_writer_that_was_killed_before_it_wrote_is_cleared_once_it_cannot_be_starting():
    for name in (".out.00000000.partial", ".out.11111111.partial"):
        Path(name).mkdir()
    os.utime(".out.00000000.partial", (0, 0))
    write_text(Path("out"), "whole")
    assert names() == [".out.11111111.partial", "out"]
