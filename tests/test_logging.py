import threading

from clip_distill import logging


def test_elapsed_time_is_redrawn_while_the_block_runs(monkeypatch):
    is_redrawn = threading.Event()
    monkeypatch.setattr(logging._ProgressBar, "update", lambda *_: is_redrawn.set())
    with logging.show_elapsed_time("Converting"):
        assert is_redrawn.wait(timeout=30)
