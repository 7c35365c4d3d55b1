import io
import sys
from threading import Event

import pytest

from emucal import progress as module
from emucal.progress import heartbeat, progress


class Log(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = Event()

    def flush(self):
        self.written.set()

    def next_line(self):
        for _ in range(2):  # the first may have been composed before this call
            self.written.clear()
            assert self.written.wait(30)
        return self.getvalue().splitlines()[-1]


@pytest.mark.parametrize(
    ("total", "steps", "said"), [(4, 1, "25%"), (None, 1200, "1,200 done"), (None, 0, "running")]
)
def test_a_log_gets_lines_even_during_one_long_step(total, steps, said, monkeypatch):
    monkeypatch.setattr(module, "FIRST_WAIT", 0.01)
    monkeypatch.setattr(sys, "stderr", log := Log())
    with heartbeat("emucal"):
        with progress("Step A", total, True) as advance:
            for _ in range(steps):
                advance()
            assert log.next_line().endswith(f"] Step A: {said}")
        assert log.next_line().endswith("] emucal: running")


def test_quick_work_and_hidden_progress_write_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := Log())
    with progress("Step A", 1, True) as advance:
        advance()
    monkeypatch.setattr(module, "FIRST_WAIT", 0.001)
    with progress("Step A", 1, False):
        log.written.wait(0.05)
    assert log.getvalue() == ""
