"""Unmodified scripts under Lightning, Accelerate and DeepSpeed, on the CPU. See `make test-launchers`."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import precaudit

SCRIPTS = Path(__file__).with_name("scripts")
PLAIN, LIGHTNING, ACCELERATE, DEEPSPEED = (
    str(SCRIPTS / f"{name}.py") for name in ("plain", "with_lightning", "with_accelerate", "with_deepspeed")
)


def python(*words):
    # DeepSpeed compiles an extension, and looks for ninja on the path.
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
    environment = os.environ | {"PATH": path, "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, env=environment, timeout=1800
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The path of a command's trace. Each command runs once."""
    known = {}

    def trace(*words):
        if words not in known:
            out = tmp_path_factory.mktemp("run") / "out"
            done = python("-m", "precaudit", "run", "-q", "--steps", "2", "-o", str(out), *words)
            assert done.returncode == 0, done.stderr
            known[words] = out
        return known[words]

    return trace


def diff(tmp_path, a, b):
    report = tmp_path / "report.json"
    done = python("-m", "precaudit", "diff", "--steps", "2", "-o", str(report), shlex.join(a), shlex.join(b))
    assert report.exists(), done.stderr
    return json.loads(report.read_text())


def assert_rounding(a, b):
    """With nothing left out: a comparison of the outputs alone would pass too."""
    found = precaudit.compare(a, b)
    assert (found.verdict, found.basis, found.skipped) == ("reduction_order", "shadows", ()), found
    for kind in ("gradient", "parameter"):
        assert sum(value.kind == kind for value in found.values) == 2 * 10
    assert sum(value.kind == "output" for value in found.values) == 2


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightning(strategy, traced):
    assert_rounding(traced(LIGHTNING), traced(LIGHTNING, "--devices", "2", "--strategy", strategy))


def test_a_bug_under_lightning(traced):
    two = traced(LIGHTNING, "--devices", "2", "--strategy", "ddp_fork", "--fast-gelu")
    found = precaudit.compare(traced(LIGHTNING), two)
    assert (found.verdict, found.origin.op, found.origin.module) == (
        "different_math",
        "aten.gelu",
        "net.second",
    )


@pytest.mark.parametrize(
    ("options", "lost", "verdict", "named"),
    [
        ([], [], "identical", None),
        (["--fp16"], [], "identical", None),
        ([], ["--lose", "optimizer"], "different_inputs", "optimizer.state_dict()"),
        ([], ["--lose", "scheduler"], "different_math", "state_dict() of the scheduler"),
        ([], ["--lose", "random"], "different_randomness", "get_rng_state"),
        (["--fp16"], ["--lose", "scaler"], "identical", "GradScaler of run b was not restored"),
        # In the middle of an epoch, Lightning starts the loader again from its first batch.
        (["--step", "2"], [], "different_inputs", "the place in the data"),
    ],
)
def test_a_resumed_run_under_lightning(options, lost, verdict, named, tmp_path):
    script = [str(SCRIPTS / "resume_with_lightning.py"), str(tmp_path), *options]
    start = "2" if "--step" in options else "4"
    found = diff(tmp_path, ["--start", start, *script], [*script, "--resume", *lost])
    assert found["verdict"] == verdict
    advice = " ".join([found["remedy"] or "", *found["warnings"]])
    assert named in advice if named else not advice


def test_accelerate_launch(traced):
    """Without MPI, `--multi_gpu` is how it starts several processes. The script asks for the CPU."""
    launch = "accelerate", "launch", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()
    one = traced(*launch, "--num_processes", "1", ACCELERATE)
    assert precaudit.compare(traced(PLAIN), one).verdict == "identical"
    assert_rounding(one, traced(*launch, "--multi_gpu", "--num_processes", "2", ACCELERATE))


@pytest.mark.parametrize("stage", "123")
def test_zero(stage, traced):
    assert_rounding(traced(PLAIN), traced("--ranks", "2", DEEPSPEED, "--stage", stage))


def test_zero_from_its_own_launcher_with_accumulation_and_clipping(traced):
    launch = (
        "deepspeed",
        "--num_accelerators",
        "2",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    )
    two = traced(*launch, DEEPSPEED, "--stage", "3", "--clip", "0.1", "--accumulate", "2")
    assert_rounding(traced(PLAIN, "--clip", "0.1"), two)


def test_one_stage_against_another(traced):
    one, three = (traced("--ranks", "2", DEEPSPEED, "--stage", stage) for stage in "13")
    found = precaudit.compare(one, three)
    # They take the gradients' norm in other formats.
    assert found.verdict in ("identical", "reduction_order", "reduced_precision") and not found.skipped


def test_bugs_under_zero(traced):
    gelu = precaudit.compare(traced(PLAIN), traced("--ranks", "2", DEEPSPEED, "--stage", "3", "--fast-gelu"))
    assert (gelu.verdict, gelu.origin.op, gelu.origin.module) == ("different_math", "aten.gelu", "second")
    summed = precaudit.compare(traced(PLAIN), traced("--ranks", "2", DEEPSPEED, "--stage", "2", "--summed"))
    assert (summed.verdict, summed.cause) == ("different_math", "gradient_scale")


@pytest.mark.parametrize("stage", "013")
def test_master_weights_in_bf16(stage, tmp_path):
    found = diff(tmp_path, [PLAIN], ["--ranks", "2", DEEPSPEED, "--stage", stage, "--bf16"])
    expected = ("undetermined", "none") if stage == "0" else ("reduced_precision", "shadows")
    assert (found["verdict"], found["basis"]) == expected


def test_an_optimizer_in_cpp_is_not_called_a_bug(traced):
    found = precaudit.compare(traced(PLAIN), traced("--ranks", "2", DEEPSPEED, "--stage", "2", "--own-adam"))
    assert found.verdict == "undetermined"


def test_tracing_changes_no_bit_under_zero(tmp_path):
    torchrun = "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    plain = python("-m", *torchrun, f"--master-port={free_port()}", DEEPSPEED, "--stage", "3")
    followed = python(
        "-m", "precaudit", "run", "-o", str(tmp_path), "--ranks", "2", DEEPSPEED, "--stage", "3"
    )
    losses = [re.findall("losses: .*", done.stdout) for done in (plain, followed)]
    assert losses[0] == losses[1] != []
