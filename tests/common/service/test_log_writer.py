import os
import threading

import pytest

from tokenway_common.service import log_writer
from tokenway_common.service.log_writer import LogWriter


@pytest.fixture
def pipe():
    """The two ends, as files."""
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb") as writer:
        yield reader, writer


@pytest.mark.parametrize("is_blocking", [True, False])
def test_a_paused_reader_loses_only_what_overflows_the_buffer(pipe, is_blocking):
    reader, end = pipe
    os.set_blocking(end.fileno(), is_blocking)
    losses = []
    writer = LogWriter(end.fileno(), losses.append)
    offered = 2 * log_writer.BUFFER_BYTES // 1024
    for number in range(offered):
        writer.add(f"{number:01023}")
    kept = offered - writer.dropped
    assert offered // 2 <= kept <= offered // 2 + 1024  # The pipe itself holds some.

    numbers = [int(reader.readline()) for _ in range(kept)]
    assert numbers == sorted(set(numbers))
    writer.flush(30)
    assert sum(losses) == writer.dropped


def test_flushing_gives_up_on_a_paused_reader(pipe):
    _, end = pipe
    writer = LogWriter(end.fileno(), print)
    writer.add("x" * 2**21)
    writer.flush(0.01)
    assert writer.dropped == 0


def test_lines_for_a_closed_pipe_are_counted(pipe):
    reader, end = pipe
    reader.close()
    writer = LogWriter(end.fileno(), print)
    for _ in range(3):
        writer.add("a line")
    writer.flush(30)
    assert writer.dropped == 3


def test_a_disk_that_fills_in_mid_line_spoils_no_later_line(tmp_path, monkeypatch):
    room = 9
    write = os.write

    def write_what_fits(descriptor, data):
        nonlocal room
        if descriptor != file.fileno():
            return write(descriptor, data)
        if not room:
            raise OSError(28, "No space left on device")
        count = write(descriptor, data[:room])
        room -= count
        return count

    losses = []
    with open(tmp_path / "log", "wb") as file:
        monkeypatch.setattr(os, "write", write_what_fits)
        writer = LogWriter(file.fileno(), losses.append)
        for line in ("first", "second", "third"):
            writer.add(line)
        writer.flush(30)
        room = 100
        writer.add("fourth")
        writer.flush(30)
    assert (tmp_path / "log").read_text() == "first\nsec\nfourth\n"
    assert losses == [2]


def test_writers_that_share_a_pipe_do_not_mix_their_lines(pipe):
    reader, end = pipe
    expected = [b"a" * 999 + b"\n", b"b" * 700 + b"\n"]

    def write_many(line):
        writer = LogWriter(end.fileno(), print)
        for _ in range(1000):
            writer.add(line.decode().strip())

    for line in expected:
        threading.Thread(target=write_many, args=[line]).start()
    assert {reader.readline() for _ in range(2000)} == set(expected)
