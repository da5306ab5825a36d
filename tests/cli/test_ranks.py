"""`precaudit run` and `diff` on scripts that start their own ranks. Most fork, which is quicker."""

import os
import runpy
import sys
import textwrap
import time
from pathlib import Path

import pytest

import precaudit
from precaudit.cli import main
from precaudit.cli.arguments import parse

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
SETUP = """
import os, signal, subprocess, sys, tempfile, time, torch
import torch.distributed as dist, torch.multiprocessing as mp
from torch import nn
from precaudit.capture import session

forking = mp.get_context("fork")

def join(rank, size, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)

def new_store():
    return os.path.join(tempfile.mkdtemp(dir=os.getcwd()), "store")

def train(rank=0, size=1, store=None, after_step=lambda rank: None):
    if store:
        join(rank, size, store)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    wrapped = nn.parallel.DistributedDataParallel(model) if store else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(3, 8, 8):
        wrapped(batch.chunk(size)[rank]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(rank)
    with open(f"weights{rank}of{size}", "w") as file:
        print(model[0].weight.tolist(), torch.rand(1).item(), file=file)

def spawn(target, size, *more):
    mp.start_processes(target, (size, new_store(), *more), size, start_method="fork")

def start(target, size, *more):
    store = new_store()
    ranks = [forking.Process(target=target, args=(rank, size, store, *more)) for rank in range(size)]
    for process in ranks:
        process.start()
    return ranks
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)


def run(body, *options, out="out"):
    Path("train.py").write_text(SETUP + textwrap.dedent(body))
    return main(["run", "-q", "-o", out, *options, "train.py"])


def saved(folder="out"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.precaudit"))


def test_ranks_are_traced_and_compute_what_they_would_have():
    assert run("train()", out="one") == 0
    environment = dict(os.environ)
    assert run("spawn(train, 2)") == 0
    assert dict(os.environ) == environment
    assert saved() == ["rank0.precaudit", "rank1.precaudit"]
    assert precaudit.compare("one", "out").verdict == "reduction_order"
    traced = Path("weights1of2").read_text()
    Path("weights1of2").unlink()
    runpy.run_path("train.py")
    assert Path("weights1of2").read_text() == traced


def test_each_run_of_a_script_is_kept_and_none_of_an_earlier_command(capsys):
    assert run("train()") == 0 and Path("out").is_file()
    assert run("train()\nspawn(train, 2)\nspawn(train, 1)") == 0
    others = ["other-run1/rank0.precaudit", "other-run3/rank0.precaudit"]
    assert saved() == [*others, "rank0.precaudit", "rank1.precaudit"]
    assert "precaudit compare out/other-run1 out" in capsys.readouterr().err
    assert precaudit.compare("out/other-run1", "out").verdict == "reduction_order"
    assert run("spawn(train, 1)") == 0
    assert saved() == ["rank0.precaudit"]


def test_workers_are_not_traced_though_they_call_a_model():
    body = """
        layer = nn.Linear(2, 2)

        def is_traced(_):
            layer(torch.ones(2))
            return bool(session.active() and session.active().mode.open)

        def load(_):
            options = {"collate_fn": is_traced, "num_workers": 1, "multiprocessing_context": "fork"}
            assert list(torch.utils.data.DataLoader(range(1), **options)) == [False]

        load(None)
        with forking.Pool(1) as pool:
            assert pool.map(is_traced, [0]) == [False]
        spawn(train, 2, load)
    """
    assert run(body, "--steps", "1") == 0
    assert saved() == ["rank0.precaudit", "rank1.precaudit"]


def test_steps_ends_the_script_that_waits_for_the_ranks(capsys):
    assert run("spawn(train, 2)\nopen('weights0of2')", "--steps", "2") == 0
    assert "ended the script after 2 steps" in capsys.readouterr().err
    assert len(precaudit.load("out/rank1.precaudit").steps) == 2


def test_steps_ends_a_script_that_waits_for_their_results(monkeypatch):
    monkeypatch.setattr("precaudit.experiments.script.watchdog._GRACE", 0.5)
    assert run("ranks = start(train, 2)\ntime.sleep(100)\nsys.exit(9)", "--steps", "1") == 0
    assert len(saved()) == 2


@pytest.mark.parametrize(
    ("ending", "said", "left"),
    [
        ("signal.raise_signal(signal.SIGKILL)", "rank 1 of 2 died without saving a trace", 1),
        ("1 / 0", "rank 1 of 2 ended with ZeroDivisionError", 2),
        ("os._exit(7)", "rank 1 of 2 ended with exit status 7", 2),
    ],
)
def test_the_rank_that_fails_first_is_named(ending, said, left, capsys):
    assert run("spawn(train, 2)") == 0
    assert run(f"spawn(train, 2, lambda rank: rank == 1 and {ending})") == 1
    assert f"precaudit: error: {said}" in capsys.readouterr().err
    assert len(list(Path("out").glob("*.precaudit"))) == left
    if left == 1:
        assert saved("out/earlier-traces") == ["rank1.precaudit"]
        with pytest.raises(precaudit.UsageError, match="rank 1 is missing"):
            precaudit.compare("out", "out")


def test_a_dead_rank_is_no_hang_although_the_script_would_wait_for_ever(capsys):
    body = """
        ranks = start(train, 2, lambda rank: signal.raise_signal(signal.SIGKILL) if rank else time.sleep(100))
        time.sleep(100)
    """
    began = time.monotonic()
    assert run(body, "--timeout", "1") == 3
    assert time.monotonic() - began < 60
    assert "rank 1 of 2 died without saving a trace, and the script had not" in capsys.readouterr().err


def test_a_rank_that_calls_no_model_is_named(capsys):
    body = """
        def work(rank, size, store):
            join(rank, size, store)
            dist.all_reduce(torch.ones(2) if rank else nn.Linear(2, 2)(torch.ones(2)).detach())

        spawn(work, 2)
    """
    assert run(body, "--timeout", "1") == 3
    assert "rank 1 of 2 called no model" in capsys.readouterr().err


def test_a_rank_that_dies_before_the_shadows_connect(capsys):
    body = """
        from precaudit.capture.distributed.channel import Channel

        def work(rank, size, store):
            join(rank, size, store)
            if rank:
                Channel._connect = lambda self: time.sleep(100)
            total = nn.Linear(2, 2)(torch.ones(2)).detach()
            dist.all_reduce(total)
            if rank:
                signal.raise_signal(signal.SIGKILL)
            total.exp()

        for process in start(work, 2):
            process.join()
    """
    with pytest.MonkeyPatch.context() as patch:  # the ranks must get out by themselves
        patch.setattr("precaudit.experiments.script.watchdog.Watchdog._patience", lambda *_: None)
        assert run(body, "--timeout", "1") == 3
    assert "rank 1 of 2 died" in capsys.readouterr().err
    assert any("did not connect" in gap.reason for gap in precaudit.load("out/rank0.precaudit").unaudited)


def test_ranks_without_a_model():
    body = """
        def work(rank, size, store):
            join(rank, size, store)
            dist.all_reduce(torch.full((4,), rank + 0.1).exp())

        spawn(work, 2)
    """
    assert run(body, "--from-launch") == 0
    assert precaudit.load("out/rank1.precaudit").ops[-1].site.op == "c10d.allreduce_"


def test_a_script_that_starts_itself_again_keeps_its_own_sitecustomize(monkeypatch, tmp_path):
    """As Lightning's ddp does it: the script's own process is rank 0."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    body = """
        if sys.argv[1:]:
            assert sys.modules["sitecustomize"].MINE and not any("startup" in entry for entry in sys.path)
            train(1, 2, sys.argv[1])
        else:
            threads, store = torch.get_num_threads(), new_store()
            other = subprocess.Popen([sys.executable, __file__, store])
            try:
                train(0, 2, store)
            finally:
                dist.destroy_process_group()
                torch.set_num_threads(threads)
    """
    assert run(body, "--steps", "2") == 0
    assert saved() == ["rank0.precaudit", "rank1.precaudit"]


def test_the_question_about_sync_batch_norm(capfd):
    assert main(["diff", "-q", "--keep", "kept", str(EXAMPLES / "sync_or_not.py")]) == 0
    report = " ".join(capfd.readouterr().out.split())
    assert "verdict reduction_order, basis shadows" in report
    assert "Run b emulated SyncBatchNorm on the CPU" in report and "seed" not in report
    assert saved("kept/b.precaudit") == ["rank0.precaudit", "rank1.precaudit"]


def test_ranks_starts_them_and_leaves_the_scripts_arguments_alone():
    body = """
        assert sys.argv[1:] == ["--r", "$HOME; x"]
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.path.abspath("store"))
    """
    assert run("train()", out="one") == 0
    Path("train.py").write_text(SETUP + textwrap.dedent(body))
    assert main(["run", "-q", "-o", "out", "--ranks", "2", "train.py", "--r", "$HOME; x"]) == 0
    assert precaudit.compare("one", "out").verdict == "reduction_order"


def test_a_program_keeps_its_status(capsys):
    Path("job.sh").write_text("#!/bin/sh\nexit $1\n")
    Path("job.sh").chmod(0o755)
    assert main(["run", "-o", "out/", "job.sh", "6"]) == 6
    assert main(["run", "-o", "out/", "sh", "job.sh", "0"]) == 3
    assert "nothing was traced" in capsys.readouterr().err
    assert main(["run", "-o", "out/", "--ranks", "2", "sh", "job.sh"]) == 2
    assert main(["diff", "--ranks", "2", "job.sh", "job.sh"]) == 2
    assert capsys.readouterr().err.count("--ranks is for a Python script") == 2


def test_the_grammar_of_launchers_and_sides():
    assert parse(["--local_rank=1", "run", "-o", "out", "train.py", "x"]).arguments == ["--local_rank=1", "x"]
    assert parse(["diff", "a.py", "--steps", "1", "--ranks 2 b.py"]).b == "--ranks 2 b.py"
    for words in (["a.py", "--stpes"], ["a.py", "b.py", "c.py"]):
        with pytest.raises(SystemExit):
            parse(["diff", *words])
