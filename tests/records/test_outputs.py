"""No output replaces a file of another kind, or widens its permissions. No failure to write stops a run."""

import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from common import data, fit, loss_of, net, traced_fit

import precaudit
from precaudit.cli import main

THEIRS = {
    "config.json": b'{"learning_rate": 0.1, "verdict": "good"}',
    "list.json": b"[1]",
    "README.md": b"# precaudit: my notes\n\nIt helped.",
    "index.html": b"<!doctype html><title>Mine</title>",
    "model.pt": b"PK\x03\x04",
}


@pytest.fixture(scope="module")
def run():
    return traced_fit(net(), data(8))


@pytest.mark.parametrize("name", THEIRS)
def test_the_users_files_stay(name, run, tmp_path):
    path = tmp_path / name
    path.write_bytes(THEIRS[name])
    run.save(tmp_path / "a")
    for write in (run.save, run.write_report, lambda path: precaudit.trace(save_to=path)):
        with pytest.raises(precaudit.PrecauditError):
            write(path)
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "a"), "-o", str(path)]) == 2
    assert path.read_bytes() == THEIRS[name]


@pytest.mark.parametrize("suffix", [".html", ".md", ".json"])
def test_every_report_replaces_any_other(suffix, run, tmp_path):
    job = net(), data(8), loss_of
    results = [
        run,
        precaudit.compare(run, run),
        precaudit.sweep(*job, modes=["bf16"]),
        precaudit.advise(*job, mode="bf16", max_rel=1),
        precaudit.budget(*job, mode="bf16"),
        run,
    ]
    path = tmp_path / f"report{suffix}"
    path.touch(0o600)
    written = set()
    for result in results:
        result.write_report(path)
        written.add(path.read_bytes())
    assert len(written) == 5 and path.stat().st_mode & 0o777 == 0o600


def test_saving_again_keeps_the_mode_and_the_link(run, tmp_path):
    run.save(tmp_path / "real")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    run.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("options", [{}, {"every": 2}])
def test_a_save_to_that_cannot_be_written_stops_nothing_even_if_warnings_are_errors(
    options, tmp_path, capsys
):
    model, folder = net(), tmp_path / "traces"
    folder.mkdir()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with precaudit.trace(model, save_to=folder / "run", quiet=True, **options) as run:
            shutil.rmtree(folder)
            folder.touch()
            fit(model, data(8), steps=3)
    assert run.ops and "cannot save the trace" in capsys.readouterr().err


def test_a_restart_that_fails_early_leaves_the_windows(tmp_path):
    model, path = net(), tmp_path / "run"
    with precaudit.trace(model, every=2, save_to=path, quiet=True):
        fit(model, data(8), steps=5)
    with pytest.raises(MemoryError), precaudit.trace(model, start=1, every=2, save_to=path, quiet=True):
        raise MemoryError
    restart = precaudit.trace(model, every=2, save_to=path, quiet=True)
    with pytest.warns(UserWarning, match="earlier trace stays"), pytest.raises(RuntimeError), restart:
        model(torch.ones(24) / 3) @ torch.ones(5)
    assert len(precaudit.load(path).windows) == 3 and precaudit.load(f"{path}.unfinished").ops


UNPRINTABLE = """
import os, sys, torch, precaudit
model = torch.nn.Linear(4, 1)
reader, closed_pipe = os.pipe()
os.close(reader)
for number, broken in enumerate((closed_pipe, os.open("/dev/full", os.O_WRONLY))):
    os.dup2(broken, 1)
    os.dup2(broken, 2)
    with precaudit.guard(model, folder="/proc/nowhere"):
        (model(torch.ones(4)) / 0).sum().backward()
    for path in (f"trace{number}", "/proc/nowhere"):
        with precaudit.trace(model, save_to=path):
            model(torch.ones(4))
"""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_closed_pipe_or_a_full_disk_changes_not_even_the_exit_status(tmp_path):
    assert subprocess.run([sys.executable, "-c", UNPRINTABLE], cwd=tmp_path, timeout=200).returncode == 0
    assert precaudit.load(tmp_path / "trace0").ops and precaudit.load(tmp_path / "trace1").ops
