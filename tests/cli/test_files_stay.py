"""`precaudit run` loses no trace, and lets no earlier one pass for a new one."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from script_kit import script

import precaudit
from precaudit.cli import main
from precaudit.experiments.script.output import launched_as


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


def run(body, options="", out="out"):
    return main(["run", "-q", "-o", out, *options.split(), script(body)])


def windows(path):
    return [window.start for window in precaudit.load(path).windows]


def fill(monkeypatch, folder):
    """No file in it can be written out."""
    sync, full = os.fsync, os.path.abspath(folder)

    def fsync(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(full):
            raise OSError(28, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_killed_rank_keeps_its_windows_although_out_was_a_single_file():
    assert run("train(1)") == 0
    assert run("on_two_ranks(9, lambda rank, step: (rank, step) == (1, 5) and kill(9))", "--every 3") == 1
    assert windows("out/rank1.precaudit") == [0, 3]
    assert precaudit.load("earlier-traces/out").ops


@pytest.mark.parametrize(
    "launcher", ["SLURM_PROCID SLURM_NTASKS", "RANK WORLD_SIZE", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE"]
)
def test_a_task_that_fails_early_touches_no_other_tasks_trace(launcher, monkeypatch):
    assert run("train(1)", out="one") == 0
    Path("out").mkdir()
    files = [Path(shutil.copy("one", f"out/rank{rank}.precaudit")) for rank in range(3)]
    for name, value in zip(launcher.split(), "13", strict=True):
        monkeypatch.setenv(name, value)
    assert run("1 / 0") == 1
    assert [len(precaudit.load(file).steps) for file in files] == [1, 1, 1]
    assert run("train(2); 1 / 0") == 1
    assert [len(precaudit.load(file).steps) for file in files] == [1, 2, 1]


def test_a_batch_script_is_no_task(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}.items():
        monkeypatch.setenv(name, value)
    assert launched_as() == (0, 1)
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert launched_as() == (0, 4)


def test_no_restart_loses_the_earlier_windows():
    assert run("train(7)", "--every 3") == 0
    assert run("train(7, lambda step: 1 / 0)", "--every 3 --start 3") == 1
    assert run("train(7, lambda step: 1 / 0)", "--every 3") == 1
    assert windows("out") == [0, 3, 6] and precaudit.load("out.unfinished").ops
    assert run("train(2); 1 / 0", "--every 3") == 1
    assert windows("out") == [0] and windows("earlier-traces/out") == [0, 3, 6]


def test_a_window_that_never_opens_is_no_success():
    assert run("train(1)") == 0
    assert run("train(1)", "--start 5") == 3
    assert not precaudit.load("out").ops and precaudit.load("earlier-traces/out").ops


def test_an_old_incident_does_not_pass_for_a_clean_runs():
    assert run("(Net(4, 1)(torch.ones(4)) / 0).sum().backward()", "--guard") == 0
    assert precaudit.load("out").record.incident
    assert run("train(2)", "--guard") == 0
    assert not Path("out").exists() and precaudit.load("earlier-traces/out").record.incident


@pytest.mark.parametrize(("body", "file"), [("train(1)", "out"), ("on_two_ranks(1)", "out/rank1.precaudit")])
def test_the_temporary_folder_is_full(body, file, monkeypatch):
    fill(monkeypatch, "tmp")
    assert run(body) == 0 and precaudit.load(file).ops


def test_the_temporary_folder_has_gone():
    assert run("import shutil; train(2, lambda step: shutil.rmtree('tmp', ignore_errors=True))") == 0
    assert run("train(1)", out="second") == 0
    assert len(precaudit.load("out").steps) == 2 and not list(Path().glob("precaudit-*"))


def test_a_full_out_keeps_both_the_old_trace_and_the_new(monkeypatch, capsys):
    assert run("train(1)", out="disk/out") == 0
    fill(monkeypatch, "disk")
    assert run("train(2)", out="disk/out") == 2
    kept = capsys.readouterr().err.rpartition("It is kept in ")[2].strip()
    assert len(precaudit.load("disk/out").steps) == 1
    assert len(precaudit.load(f"{kept}/rank0.precaudit").steps) == 2


def test_a_checkpoint_that_the_script_writes_to_out_stays():
    assert run("torch.save(train(1).state_dict(), 'out')") == 2
    with pytest.raises(precaudit.TraceFileError, match="not a precaudit trace"):
        precaudit.load("out")
