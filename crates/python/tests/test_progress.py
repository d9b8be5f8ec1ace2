"""The line that a slow call shows."""

import io
import sys
import threading

import pytest
import torch

from support import on_tiles
from zellige import _native, _progress

X = torch.ones(4, 3)


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.written.set()


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.001)
    monkeypatch.setattr(_progress, "_SECONDS_BETWEEN_LINES", 0.001)


def test_the_line_has_the_innermost_activity_and_is_wiped(at_once, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    def wait_for(text):
        while text not in terminal.getvalue():
            assert terminal.written.wait(60)
            terminal.written.clear()

    with _progress.progress("outer"):
        with _progress.progress("the inner part"):
            wait_for("zellige: the inner part, ")
        wait_for("zellige: outer, ")
    *lines, wiped, rest = terminal.getvalue().split("\r")
    assert wiped == " " * max(map(len, lines)) and rest == ""


def test_a_first_call_says_what_it_is_doing_and_a_later_one_says_nothing(at_once, monkeypatch):
    def long_chain(x):
        for _ in range(300):
            x = x.softmax(1)
        return x

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    model = on_tiles(long_chain)
    model(X)
    shown = terminal.getvalue()
    assert shown.index("zellige: recording the model's ops") < shown.index("zellige: compiling: planning op ")
    assert str(_native.Progress()) == ""
    model(X)
    assert terminal.getvalue() == shown


def test_nothing_is_shown_where_nobody_watches(at_once, capsys):
    on_tiles(torch.tanh)(X)
    assert capsys.readouterr().err == ""
