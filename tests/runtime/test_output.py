import fcntl
import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import ExitStack

import pytest
from spawning import ANNOUNCE, DEADLINE, eventually, state_of


class Terminal:
    """The keyboard and screen of a launcher that runs in the foreground of a terminal."""

    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._unread = b""

    def type(self, keys):
        os.write(self._descriptor, keys)

    def expect(self, text):
        while text not in self._unread:
            assert select.select([self._descriptor], [], [], DEADLINE)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, _, self._unread = self._unread.partition(text)
        return before


@pytest.fixture
def on_terminal(spawn):
    with ExitStack() as stack:
        ours, theirs = pty.openpty()
        stack.callback(os.close, ours)
        stack.callback(os.close, theirs)
        options = dict.fromkeys(("stdin", "stdout", "stderr"), theirs) | {
            "start_new_session": True,
            "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        }
        yield lambda code: (spawn.launch(code, **options), Terminal(ours))


def test_lines_are_whole_tagged_and_in_order(spawn):
    code = """
    for i in range(2000):
        for piece in ("line ", f"{i} of ", f"{rank}\\n"):
            os.write(1, piece.encode())
    sys.stderr.write("no newline")
    """
    job = spawn.launch(code, 3).finish()
    for rank in range(3):
        own = [line for line in job.out.splitlines() if line.startswith(f"[{rank}]")]
        assert own == [f"[{rank}] line {i} of {rank}" for i in range(2000)]
    assert sorted(job.err.splitlines()) == [f"[{rank}] no newline" for rank in range(3)]


def test_huge_lines_and_any_bytes_pass_unchanged(spawn):
    job = spawn.launch("sys.stdout.buffer.write(bytes([254 + rank, 0]) * 2_000_000 + b'\\n')")
    expected = [b"[%d] " % rank + bytes([254 + rank, 0]) * 2_000_000 for rank in range(2)]
    assert sorted(job.finish().raw.splitlines()) == expected


def test_only_rank_0_reads_stdin(spawn):
    job = spawn.launch("print(repr(sys.stdin.read()))", stdin=subprocess.PIPE)
    job.communicate(b"typed\n", DEADLINE)
    assert job.finish().lines == ["[0] 'typed\\n'", "[1] ''"]


def test_breakpoint_on_a_terminal(on_terminal):
    job, terminal = on_terminal("""
    answer = 41
    if rank == 0:
        breakpoint()
        print("resumed")
    """)
    terminal.expect(b"[0] (Pdb) ")
    terminal.type(b"p answer + 1\n")
    terminal.expect(b"42")
    terminal.expect(b"(Pdb) ")
    terminal.type(b"continue\n")
    terminal.expect(b"resumed\r\n")
    job.finish()


def test_ctrl_c_on_a_terminal_reaches_each_rank_once(spawn, on_terminal):
    job, terminal = on_terminal(f"""
    signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
    {ANNOUNCE}
    wait_for("done")
    """)
    spawn.pids(2)
    terminal.type(b"\x03")
    terminal.expect(b"interrupted")
    terminal.expect(b"interrupted")
    (spawn.folder / "done").touch()
    assert b"interrupted" not in terminal.expect(b"commlib: stopped by SIGINT")
    job.finish(128 + signal.SIGINT)


def test_a_closed_pipe_ends_the_job_quietly(spawn):
    code = f"{ANNOUNCE}\nfor _ in range(3000): print('y'); time.sleep(0.01)"
    job = spawn.launch(code, stdout=subprocess.PIPE)
    pids = spawn.pids(2)
    job.stdout.close()
    assert job.finish(128 + signal.SIGPIPE).err == ""
    assert not any(map(state_of, pids))


def test_a_stalled_reader_does_not_block_signals(spawn):
    job = spawn.launch(
        f"{ANNOUNCE}\nfor _ in range(10**6): print('y' * 999)", stdout=subprocess.PIPE
    )
    pids = spawn.pids(2)
    eventually(lambda: all(state_of(pid) == "S" for pid in pids))
    job.terminate()
    assert job.finish(128 + signal.SIGTERM).last_error_line == "commlib: stopped by SIGTERM"
