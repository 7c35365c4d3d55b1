import io
import sys
from threading import Event

import pytest

from emucal import progress as module
from emucal.progress import progress


class Log(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = Event()

    def flush(self):
        self.written.set()


@pytest.mark.parametrize(
    ("total", "steps", "said"), [(4, 1, "25%"), (None, 1200, "1,200 done"), (None, 0, "running")]
)
def test_a_log_gets_lines_even_during_one_long_step(total, steps, said, monkeypatch):
    monkeypatch.setattr(module, "FIRST_WAIT", 0.01)
    monkeypatch.setattr(sys, "stderr", log := Log())
    with progress("Step A", total, True) as advance:
        for _ in range(steps):
            advance()
        for _ in range(2):  # the first line may have been composed before the last step
            log.written.clear()
            assert log.written.wait(30)
    assert log.getvalue().splitlines()[-1].startswith(f"Step A: {said} after 0:00:")


def test_quick_work_and_hidden_progress_write_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := Log())
    with progress("Step A", 1, True) as advance:
        advance()
    monkeypatch.setattr(module, "FIRST_WAIT", 0.001)
    with progress("Step A", 1, False):
        log.written.wait(0.05)
    assert log.getvalue() == ""
