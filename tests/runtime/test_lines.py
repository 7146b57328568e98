"""The merging of output, on a clock that the test controls."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commlib.runtime import lines
from commlib.runtime.lines import Screen, Stream
from commlib.runtime.tracebacks import TracebackScanner


def shown(*steps):
    """Play (time, rank, bytes) steps, where None for bytes ends the stream."""
    written = []
    screen = Screen()
    screen.streams = [Stream(b"[%d] " % rank, written.append) for rank in range(2)]
    due = math.inf
    for now, rank, data in steps:
        while due <= now:
            due = screen.show(due)
        if data is None:
            screen.streams[rank].ended = True
        else:
            screen.streams[rank].feed(data, now)
        due = screen.show(now)
    return b"".join(written)


def test_a_prompt_shows_without_a_newline():
    assert shown((0, 0, b"(Pdb) ")) == b""
    assert shown((0, 0, b"(Pdb) "), (0.2, 1, b"")) == b"[0] (Pdb) "


def test_others_wait_for_a_shown_line_to_finish():
    steps = (0, 0, b"one "), (0.3, 1, b"other\n"), (0.9, 0, b"line\n")
    assert shown(*steps) == b"[0] one line\n[1] other\n"


def test_others_do_not_wait_for_ever():
    steps = (0, 0, b"one "), (0.3, 1, b"other\n"), (5, 0, b"line\n")
    assert shown(*steps) == b"[0] one \n[1] other\n[0] line\n"


def test_an_interrupted_line_is_not_ended_twice():
    assert shown((0, 0, b"a"), (0.3, 1, b"b\n"), (5, 0, b"\nc\n")) == b"[0] a\n[1] b\n[0] c\n"


def test_a_progress_bar_keeps_its_tag():
    steps = (0, 0, b"\r10%"), (0.2, 0, b"\r"), (0.3, 0, b"90%\r\n\n")
    assert shown(*steps) == b"\r[0] 10%\r[0] 90%\r\n[0] \n"


def test_a_last_line_gets_its_newline():
    steps = (0, 0, b"a"), (0, 1, b"b"), (0.2, 1, None), (0.3, 0, None)
    assert shown(*steps) == b"[0] a\n[1] b\n"


def test_what_is_held_is_bounded(monkeypatch):
    monkeypatch.setattr(lines, "MAX_HELD", 4)
    assert shown((0, 0, b"a"), (0.2, 1, b"12345")) == b"[0] a\n[1] 12345"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 1), st.text("a\xff\n", max_size=4)), max_size=15))
def test_lines_stay_whole_however_they_are_cut(writes):
    steps = [(0.06 * i, rank, text.encode()) for i, (rank, text) in enumerate(writes)]
    output = shown(*steps, (0.95, 0, None), (0.95, 1, None)).splitlines()
    for rank in range(2):
        expected = b"".join(data for _, writer, data in steps if writer == rank).splitlines()
        assert [line[4:] for line in output if line.startswith(b"[%d] " % rank)] == expected


TRACEBACK = b'Traceback (most recent call last):\n  File "x.py", line 1\n    f()\n'


@pytest.mark.parametrize(
    ("stderr", "exception"),
    [
        (b"KeyError: no traceback\n", None),
        (TRACEBACK, None),
        (TRACEBACK + b"A: one\n\n" + TRACEBACK + b"B: two\nmore\n", "B: two"),
        (TRACEBACK + b"A: caught\n" + b"log\n" * 20, None),
    ],
)
def test_spotting_the_last_exception(stderr, exception):
    spotter = TracebackScanner()
    spotter.feed(stderr[:10])
    spotter.feed(stderr[10:])
    assert spotter.exception() == exception
