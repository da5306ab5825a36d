"""`precaudit run` on scripts that know nothing of it."""

import os
import runpy
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import torch

import precaudit
from precaudit.cli import main

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
CLASSIFIER = str(EXAMPLES / "train_classifier.py")
SETUP = """
import os, signal, sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def step():
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


def script(body, setup=SETUP, name="train.py"):
    Path(name).write_text(setup + textwrap.dedent(body))
    return name


def run(*words, status=0, out="out.precaudit"):
    path = Path(out).absolute()
    assert main(["run", "-o", out, *words]) == status
    return precaudit.load(path)


def process(*words):
    return subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, timeout=300)


def line_of(path, code):
    return next(i for i, line in enumerate(Path(path).read_text().splitlines(), 1) if code in line)


def test_runs_of_one_script_get_the_right_verdicts():
    def traced(*words):
        return run("--steps", "2", *words)

    plain = traced(CLASSIFIER)
    assert len(plain.steps) == 2 and not plain.unaudited
    assert precaudit.compare(plain, traced(CLASSIFIER)).verdict == "identical"
    assert precaudit.compare(plain, traced(CLASSIFIER, "--seed", "1")).verdict == "different_inputs"
    assert precaudit.compare(plain, traced("--precision", "bf16", CLASSIFIER)).verdict == "reduced_precision"
    bug = precaudit.compare(plain, traced(CLASSIFIER, "--fast-gelu", "--bf16"))
    assert (bug.verdict, bug.origin.module) == ("different_math", "blocks.2")
    assert (bug.origin.file, bug.origin.line) == (CLASSIFIER, line_of(CLASSIFIER, "F.gelu"))


def test_the_trainer_of_transformers():
    pytest.importorskip("accelerate")
    trainer = str(EXAMPLES / "train_with_trainer.py")
    plain = run("--steps", "2", trainer)
    assert [step.updated for step in plain.steps] == [True, True] and not plain.unaudited
    assert (
        precaudit.compare(plain, run("--steps", "2", trainer, "--accumulate", "2")).verdict
        == "reduction_order"
    )
    bug = precaudit.compare(plain, run("--steps", "2", trainer, "--activation", "gelu"))
    assert (bug.verdict, bug.origin.module) == ("different_math", "transformer.h.0.mlp.act")


def test_the_script_computes_and_prints_what_it_would_have(capsys):
    name = script("""
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.randn(4, 8)).sum()
            loss.backward()
            optimizer.step()
        print(__name__, sys.argv[1:], model[0].weight.tolist(), torch.rand(1).item())
    """)
    sys.argv = [name, "-o", "x"]
    runpy.run_path(name, run_name="__main__")
    untraced, call = capsys.readouterr().out, torch.nn.Module.__call__
    run(name, "-o", "x")
    printed = capsys.readouterr()
    assert printed.out == untraced and "accurate to" in printed.err and torch.nn.Module.__call__ is call


def test_steps_ends_the_script_cleanly(capsys):
    name = script("""
        try:
            while True:
                try:
                    step()
                except Exception:
                    pass
        finally:
            print("cleaned up")
    """)
    trace = run("--steps", "3", name)
    printed = capsys.readouterr()
    assert [step.updated for step in trace.steps] == [True] * 3 and trace.record.error is None
    assert printed.out == "cleaned up\n" and "ended the script after 3 steps" in printed.err
    whole = run(script("for _ in range(3): step()"))
    assert precaudit.compare(trace, whole).verdict == "identical" and len(trace.ops) == len(whole.ops)
    run("--steps", "9", "train.py")
    assert "ended by itself after 3 optimizer steps" in capsys.readouterr().err


def test_building_the_model_is_not_traced_and_parts_have_their_full_names():
    trace = run(
        script("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
                self.head = nn.Linear(self.body(torch.zeros(1, 8)).shape[1], 2)

        net = Net()
        nn.utils.parametrizations.spectral_norm(net.head)
        nn.Linear(8, 8, device="meta")(torch.ones(8, device="meta"))
        net.apply(lambda m: hasattr(m, "bias") and nn.init.normal_(m.bias))
        x = nn.Tanh()(torch.randn(4, 8))
        net.head(net.body(x))
    """)
    )
    assert {op.site.module.partition(".")[0] for op in trace.ops} == {"body", "head"}


@pytest.fixture
def interruptible():
    """A shell's background job inherits an ignored SIGINT, which `precaudit run` respects."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("sys.exit(7)", 7, "saved the trace so far"),
        ("sys.exit('no data')", 1, "no data\n"),
        ("raise ValueError('mine')", 1, 'Traceback (most recent call last):\n  File "{}"'),
        ("model(torch.ones(3))", 1, "RuntimeError"),
        ("signal.raise_signal(signal.SIGINT)", 130, "KeyboardInterrupt"),
    ],
)
def test_a_failed_script_keeps_its_status_and_its_trace(ending, status, said, capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    path = os.path.abspath(script(f"step()\nos.chdir('..')\n{ending}"))
    trace = run(path, status=status)
    assert trace.steps[0].updated and trace.record.error and said.format(path) in capsys.readouterr().err


@pytest.mark.usefixtures("interruptible")
def test_a_signal_waits_until_the_records_are_whole(monkeypatch):
    from precaudit.capture.measure.ledger import Ledger

    whole, flush, calls = run(script("step()")), Ledger.flush, []

    def interrupted(ledger):
        calls.append(ledger)
        if len(calls) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return flush(ledger)

    monkeypatch.setattr(Ledger, "flush", interrupted)
    trace = run(script("for _ in range(50): step()"), status=130)
    assert trace.steps[0].ops == whole.steps[0].ops


IN_A_THREAD = """
import threading
def train():
    for _ in range(3):
        step()
thread = threading.Thread(target=train)
thread.start()
thread.join()
torch.save(model.state_dict(), "final.pt")
"""


def test_training_in_another_thread_is_the_same_run():
    plain = run(script("for _ in range(3):\n    step()"), out="plain.precaudit")
    threaded = run(script(IN_A_THREAD))
    assert len(threaded.record.steps) == 3 and precaudit.compare(plain, threaded).verdict == "identical"
    with precaudit.trace(quiet=True):  # the thread's trace has left nothing installed
        pass


IN_A_POOL = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    pool.submit(lambda: [step() for _ in range(10**6)])
torch.save(model.state_dict(), "final.pt")
"""


@pytest.mark.parametrize("source", [IN_A_THREAD.replace("range(3)", "range(10**6)"), IN_A_POOL])
@pytest.mark.parametrize("window", [(), ("--start", "1")])
def test_steps_ends_a_script_that_trains_in_a_thread_before_it_saves_anything(
    source, window, capsys, monkeypatch
):
    monkeypatch.setattr("threading.excepthook", threading.__excepthook__)
    trace = run(*window, "--steps", "1", script(source))
    assert sum(step.traced for step in trace.record.steps) == 1
    assert not Path("final.pt").exists()
    said = capsys.readouterr().err
    assert "ended the script" in said and "Traceback" not in said


def test_a_thread_runs_on_if_the_main_one_cannot_be_ended(capsys, monkeypatch):
    monkeypatch.setattr("precaudit.experiments.script.main_thread._PATIENCE", 0.1)
    run(script(IN_A_THREAD))
    trained = torch.load("final.pt")
    deaf = "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])" + IN_A_THREAD
    deaf += "signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])"
    assert len(run("--steps", "1", script(deaf)).record.steps) == 1
    torch.testing.assert_close(torch.load("final.pt"), trained, rtol=0, atol=0)
    assert "ended the trace after 1 step" in capsys.readouterr().err


def test_a_thread_that_only_evaluates_does_not_take_the_trace():
    warm_up = """
    import threading
    thread = threading.Thread(target=torch.no_grad()(model), args=[torch.ones(4, 8)])
    thread.start()
    thread.join()
    step()
    """
    assert run(script(warm_up)).record.steps[0].updated


def test_a_script_without_a_model(capsys):
    name = script("print(torch.randn(9).exp().sum())", setup="import torch\n")
    assert not run(name, status=3).ops and "--from-launch" in capsys.readouterr().err
    assert [op.site.op for op in run("--from-launch", name).ops][-2:] == ["aten.exp", "aten.sum"]


def test_a_module_with_a_sibling():
    script("from sibling_of_train import step\nstep()", setup="", name="train_module.py")
    script("", name="sibling_of_train.py")
    assert run("-m", "train_module").steps[0].updated


def test_precision_outlasts_the_scripts_own_autocast_and_trains():
    name = script("""
        x = torch.randn(4, 8)
        outputs = []
        for _ in range(3):
            with torch.autocast("cpu", enabled=False):
                y = model(x)
            outputs.append(y.detach().numpy().tobytes())
            nn.functional.mse_loss(y, torch.ones(4, 2)).backward()
            optimizer.step()
        assert len(set(outputs)) == 3 and not torch.is_autocast_enabled("cpu")
    """)
    for mode in ("bf16", "tf32"):
        products = [op for op in run("--precision", mode, name).ops if op.site.op.endswith("mm")]
        assert {(op.site.phase, op.effective_format) for op in products} == {
            ("forward", mode),
            ("backward", mode),
        }


def test_the_scripts_own_dispatch_mode_and_compile():
    name = script("""
        from torch.utils.flop_counter import FlopCounterMode
        model = torch.compile(model, backend="aot_eager")
        with FlopCounterMode(display=False) as counter:
            step()
        flops = counter.get_total_flops()
        step()
        assert counter.get_total_flops() == flops > 0
    """)
    trace = run(name)
    assert [step.updated for step in trace.steps] == [True, True] and not trace.unaudited


def test_a_data_loaders_workers_are_not_traced():
    name = script("""
        from precaudit.capture.session import active
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, i): return torch.ones(8) * i, bool(active() and active().mode.open)
        step()
        loader = torch.utils.data.DataLoader(Rows(), 4, num_workers=1, multiprocessing_context="fork")
        for x, traced in loader:
            assert not traced.any()
            model(x)
    """)
    assert len(run(name).steps) == 2


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-o train.py train.py", "is not a trace"),
        ("-o train.py/ train.py", "is not a trace"),
        ("-o train.py/out train.py", "cannot write"),
        ("-o out.html train.py", "precaudit report"),
        ("-o out absent.py", "no such file"),
        ("-o out python train.py", "leave out `python`"),
        ("-o out -m absent_module", "no such module"),
    ],
)
def test_mistakes_are_caught_before_the_script_runs(line, said, capsys):
    script("print('ran')", setup="")
    assert main(["run", *line.split()]) == 2
    printed = capsys.readouterr()
    assert said in printed.err and not printed.out and os.listdir() == ["train.py"]
    assert Path("train.py").read_text() == "print('ran')"


def test_a_script_that_fails_at_once_leaves_the_old_trace(capsys):
    old = run(script("step()"))
    assert (
        len(run(script("sys.exit(2)"), status=2).ops) == len(old.ops)
        and "as it was" in capsys.readouterr().err
    )


def test_torch_is_imported_by_the_script_and_a_hard_exit_saves():
    setup = "import sys\nassert not {'torch', 'numpy'} & set(sys.modules)\nimport precaudit.testing\n" + SETUP
    done = process("precaudit", "run", "-o", "out.precaudit", script("step()\nos._exit(5)", setup))
    assert done.returncode == 5, done.stderr
    assert precaudit.load("out.precaudit").steps[0].updated


def test_torchrun_writes_one_file_for_each_rank_though_one_evaluates_alone():
    evaluation = """
        if rank == 0 and (calls := globals().get("calls", 0) + 1) == 2:
            with torch.no_grad():
                getattr(model, "module", model)(x)
        if ranks > 1:
            dist.barrier()
"""
    source = Path(CLASSIFIER).read_text().replace("zero_grad()\n", "zero_grad()" + evaluation)
    run("--steps", "2", script("", source)).save("job/rank2.precaudit")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    done = process(*f"{torchrun} -m precaudit run -o job --steps 2 --timeout 100".split(), "train.py")
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir("job")) == ["rank0.precaudit", "rank1.precaudit"]
    assert precaudit.compare("out.precaudit", "job").verdict == "reduction_order"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["model", "step"])
def test_compiled_code_runs_as_it_does_without_the_command(name):
    loop = "for _ in range(5): step()\ntorch.save(list(model.parameters()), 'weights')\n"
    compiled = script(f"{name} = torch.compile({name}, backend='aot_eager')\n{loop}", name="compiled.py")
    torch.compiler.reset()
    runpy.run_path(compiled)
    plain = torch.load("weights")
    torch.compiler.reset()
    run(compiled)
    assert all(map(torch.equal, plain, torch.load("weights")))
    torch.compiler.reset()
    traced = run("--steps", "2", compiled)
    assert len(traced.steps) == 2 and not traced.unaudited
    assert any(node.fused for node in traced.record.nodes.values())
    diff = precaudit.compare(run("--steps", "2", script(loop), out="eager.precaudit"), traced)
    assert diff.verdict in ("identical", "reduction_order")


LONG = """
for number in range(12):
    if number == KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.randn(4, 8)).abs().mul(1e4 if number == 7 else 1).exp().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    open("reached", "w").write(str(number))
"""


@pytest.mark.parametrize(
    ("words", "steps", "reached"),
    [
        ("--start 2 --steps 2", [2, 3], 3),
        ("--every 3 --start 1", [1, 4, 7, 10], 11),
        ("--start 0 --steps 1", [0], 0),
    ],
)
def test_windows(words, steps, reached):
    traced = run(*words.split(), script(LONG.replace("KILLED", "-1")))
    assert sorted({op.site.step for op in traced.ops}) == steps and Path("reached").read_text() == str(
        reached
    )


def test_the_guard(capfd):
    finding = run("--guard", script(LONG.replace("KILLED", "-1"))).findings[0]
    assert (finding.site.op, finding.site.line, finding.site.step) == (
        "aten.exp",
        line_of("train.py", ".exp()"),
        7,
    )
    assert Path("incident-step7.precaudit").exists() and Path("reached").read_text() == "11"
    assert main(["run", "--guard", "--steps", "3", "-o", "healthy.precaudit", "train.py"]) == 0
    assert (
        "no incident in 3 backward passes" in capfd.readouterr().err
        and not Path("healthy.precaudit").exists()
    )


def test_a_killed_run_keeps_its_windows_and_incidents():
    done = process(
        "precaudit", "run", "--guard", "--every", "4", "-o", "out", script(LONG.replace("KILLED", "10"))
    )
    assert done.returncode == -signal.SIGKILL
    assert [window.start for window in precaudit.load("out").windows] == [0, 4, 8]
    assert precaudit.load("incident-step7.precaudit").findings[0].site.op == "aten.exp"
