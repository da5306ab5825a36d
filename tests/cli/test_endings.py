"""A script ends under `run` as it does under `python`, and nothing outlives `diff` or `check_parallel`."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from script_kit import RUN, finished, script, wait_until

import precaudit
from precaudit.experiments.script import commands, watchdog
from precaudit.experiments.script.plan import Plan
from precaudit.experiments.script.roster import Entry, Roster


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))


def leftovers():
    return list(Path("tmp").glob("precaudit-*"))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_threads_exit_handlers_and_chained_handlers_save_their_checkpoints():
    body = """
        model = train(1)
        def save(when):
            torch.save(model, "model.pt")
            print(when)
        atexit.register(save, "at exit")
        threading.Thread(target=lambda: (time.sleep(0.5), save("in a thread"))).start()
        previous = signal.signal(signal.SIGTERM, lambda *_: save(f"after {previous!r}"))
        kill(signal.SIGTERM)
        assert signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN)
    """
    done = finished([*RUN, "-o", "out", script(body)])
    assert done.stdout.splitlines() == ["after <Handlers.SIG_DFL: 0>", "in a thread", "at exit"], done.stderr
    assert done.returncode == 0 and precaudit.load("out").ops


@pytest.mark.parametrize(
    ("number", "ending"),
    [
        (signal.SIGHUP, "kill(signal.SIGHUP)"),
        (signal.SIGTERM, "threading.Timer(0.3, kill, [signal.SIGTERM]).start(); train(10**6)"),
        (
            signal.SIGTERM,
            "signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_DFL), kill(15))); kill(15)",
        ),
        (
            signal.SIGTERM,
            "threading.Timer(0.3, kill, [signal.SIGTERM]).start(); torch.futures.Future().wait()",
        ),
    ],
    ids=["hang-up", "in an op", "passed on by a handler", "stuck in native code"],
)
def test_a_fatal_signal_saves_the_trace_and_raises_nothing(number, ending):
    body = f"""
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup's setting is inherited
        train(1)
        try:
            {ending}
        except:
            print("swallowed", flush=True)
        print("still running", flush=True)
    """
    done = finished([*RUN, "-o", "out", script(body)])
    assert (done.returncode, done.stdout) == (-number, ""), done.stderr
    assert precaudit.load("out").steps[0].updated and not leftovers()


def test_a_fatal_signal_saves_the_open_window():
    done = finished(
        [*RUN, "-o", "out", "--start", "2", script("train(9, lambda step: step == 4 and kill(15))")]
    )
    assert done.returncode == -signal.SIGTERM
    assert {op.site.step for op in precaudit.load("out").ops} == {2, 3, 4}


def test_a_script_that_starts_itself_again():
    body = """
        if not sys.argv[1:]:
            train(2)
            os.execvp(sys.executable, [sys.executable, "-c", "print('again')"])
    """
    done = finished([*RUN, "-o", "out", script(body)])
    assert done.stdout == "again\n" and len(precaudit.load("out").steps) == 2 and not leftovers()


def test_a_fork_that_is_terminated_at_once_takes_only_itself_along():
    body = """
        train(1)
        for _ in range(10):
            child = mp.get_context("fork").Process(target=time.sleep, args=(100,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
    """
    assert finished([*RUN, "-o", "out", script(body)]).returncode == 0


def test_a_launcher_gets_the_signal_and_all_the_time_it_needs():
    Path("job.sh").write_text(
        "trap 'sleep 1; touch saved; exit 9' TERM\nkill $PPID\nfor i in $(seq 200); do sleep 0.1; done"
    )
    assert finished([*RUN, "-o", "out", "sh", "job.sh"]).returncode == 9 and Path("saved").exists()


def test_a_launcher_gets_a_signal_that_lands_on_another_thread():
    def signal_this_thread():
        wait_until(Path("begun").exists)
        time.sleep(0.2)
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

    threading.Thread(target=signal_this_thread, daemon=True).start()
    with pytest.raises(SystemExit, match="9"):
        commands.run(["sh", "-c", "trap 'exit 9' TERM; touch begun; for i in $(seq 200); do sleep 0.1; done"])


def test_ranks_that_outlive_the_script_go_on_and_save_by_themselves():
    body = """
        def each_step(rank, step):
            open("begun", "w")
            while os.path.exists(f"/proc/{parent}/exe"):
                time.sleep(0.1)

        parent, store = os.getpid(), os.path.abspath("store")
        for rank in range(2):
            mp.get_context("fork").Process(target=as_rank, args=(rank, store, 2, each_step)).start()
        while not os.path.exists("begun"):
            time.sleep(0.1)
        kill(signal.SIGTERM)
    """
    assert finished([*RUN, "-o", "out", script(body)]).returncode == -signal.SIGTERM
    assert [len(precaudit.load(f"out/rank{rank}.precaudit").steps) for rank in range(2)] == [2, 2]


def test_only_descendants_on_this_host_are_signalled(monkeypatch):
    monkeypatch.setattr(watchdog, "_GRACE", 0.1)
    monkeypatch.setattr(Roster, "is_alive", lambda *_: True)
    stranger = int(subprocess.check_output("sleep 60 >/dev/null & echo $!", shell=True))
    ours, namesake = (subprocess.Popen(["sleep", "60"]) for _ in range(2))
    try:
        roster = Roster.create(Plan(), "tmp")
        for entry in (Entry(stranger), Entry(ours.pid), Entry(namesake.pid, host="another")):
            roster.write(entry)
        watchdog.stop_ranks(roster)
        assert ours.wait(10) == -signal.SIGTERM and namesake.poll() is None and not is_gone(stranger)
    finally:
        namesake.kill()
        os.kill(stranger, signal.SIGKILL)


STUBBORN = """
import subprocess
def hang(*_):
    child = subprocess.Popen(["sleep", "100"])
    with open(f"pids{os.getpid()}.partial", "w") as file:
        print(os.getpid(), child.pid, file=file)
    os.rename(file.name, "pids")
    time.sleep(100)
"""
IN_PARALLEL = """
import precaudit
def loss(model, x):
    if dist.is_initialized():
        hang()
    return model(x).sum()
precaudit.check_parallel(torch.nn.Linear(4, 1), torch.ones(2, 4), loss, world_size=1)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(
    ("body", "words"),
    [("train(1, hang)", "-m precaudit diff train.py train.py"), (IN_PARALLEL, "train.py")],
    ids=["diff", "check_parallel"],
)
def test_children_and_temporary_files_end_with_their_parent(body, words, number):
    script(STUBBORN + body)
    parent = subprocess.Popen([sys.executable, *words.split()])
    wait_until(Path("pids").exists)
    assert leftovers()
    parent.send_signal(number)
    assert parent.wait(60) == -number
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    wait_until(lambda: all(map(is_gone, pids)) and not leftovers(), seconds=30)
