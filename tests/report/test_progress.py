"""Long work shows that it is alive, but only in a terminal."""

import pytest
import torch

import precaudit
from precaudit.api import compare
from precaudit.report import progress


@pytest.mark.parametrize(
    ("terminal", "quiet", "said"), [("1", False, True), ("0", False, False), ("1", True, False)]
)
def test_a_long_trace_counts_its_results(terminal, quiet, said, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setattr(progress, "_FIRST_BEAT", 0)
    with precaudit.trace(quiet=quiet):
        torch.ones(3).exp()
    assert ("precaudit: 2 results traced in" in capsys.readouterr().err) == said


def test_only_the_outermost_work_has_a_bar(monkeypatch, capsys, tmp_path):
    with precaudit.trace(quiet=True) as run:
        precaudit.watch("y", torch.ones(3).exp())
    run.save(path := tmp_path / "run.precaudit")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(progress.threading, "Timer", AtOnce)
    compare.compare(path, path)
    shown = capsys.readouterr().err
    assert "comparing the runs" in shown and "loading" not in shown
    compare.load(path)
    assert "loading a trace" in capsys.readouterr().err


class AtOnce:
    def __init__(self, delay, work):
        self.start, self.cancel, self.join = work, int, int
