"""Tells whoever is watching what a slow call is doing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from . import _native

_QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_LINES = 0.25

Activity = str | Callable[[], str]


class _Thread(threading.local):
    def __init__(self) -> None:
        # Each is a part of the one before it.
        self.activities: list[Activity] = []


_thread = _Thread()


@contextmanager
def progress(activity: Activity) -> Iterator[None]:
    """Keeps a line on stderr, in a terminal or a notebook, with the innermost activity and the time so far."""
    activities = _thread.activities
    starts_line = not activities and (sys.stderr and sys.stderr.isatty() or "ipykernel" in sys.modules)
    activities.append(activity)
    try:
        with _line(activities) if starts_line else nullcontext():
            yield
    finally:
        activities.pop()


@contextmanager
def _line(activities: list[Activity]) -> Iterator[None]:
    compiler = _native.Progress()
    started = time.monotonic()
    done = threading.Event()

    def show() -> None:
        width = 0
        while not done.wait(_SECONDS_BETWEEN_LINES if width else _QUIET_SECONDS):
            activity = activities[-1]
            parts = ["zellige", activity() if callable(activity) else activity, str(compiler)]
            line = f"{': '.join(filter(None, parts))}, {time.monotonic() - started:.0f} s"
            width = max(width, len(line))
            print(f"\r{line:{width}}", end="", file=sys.stderr, flush=True)
        if width:
            print("\r" + " " * width, end="\r", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=show, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
