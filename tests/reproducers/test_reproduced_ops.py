"""A reproducer fails while a kernel's fault is there, and passes once it is mended."""

import re

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from common import traced_call
from reproducer_kit import add_into, argmax, inputs_of, mended, moments, run_alone, silu, status, wrong_aten

import precaudit
from precaudit import UsageError, _torch, compare

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")


@pytest.fixture
def script(tmp_path):
    return tmp_path / "repro.py"


def fails_until_mended(fn, script, **options):
    traced_call(fn, **options).findings[0].write_reproducer(script)
    assert status(script) == 1
    with mended():
        assert status(script) == 0


def advised(owner, script):
    """The arguments that the error tells the user to trace with."""
    with pytest.raises(UsageError, match="there is no reproducer") as caught:
        owner.write_reproducer(script)
    assert not script.exists()
    options = {"keep_inputs": re.search(r"keep_inputs='(.*?)'", str(caught.value))[1]}
    if budget := re.search(r"keep_mb=(\d+)", str(caught.value)):
        options["keep_mb"] = int(budget[1])
    return options


def test_it_needs_only_torch_and_the_kernel(script, tmp_path):
    x = torch.randn(40, 30)
    traced_call(lambda: silu(x, "factor"), keep_mb=1).save(tmp_path / "b.precaudit")
    diff = compare(traced_call(lambda: F.silu(x)), tmp_path / "b.precaudit")
    assert diff.cause == "wrong_kernel" and "--reproducer" in str(diff)
    diff.write_reproducer(script)
    broken, fixed = run_alone(script), run_alone(script, MENDED="1")
    assert (broken.returncode, fixed.returncode) == (1, 0), broken.stderr + fixed.stderr
    assert "out: relative error 2.50e-01 against fp64" in broken.stdout
    assert safetensors.torch.load_file(script.with_suffix(".safetensors"))["x_storage"].equal(x.view(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [20, 3000])
@pytest.mark.parametrize("fault", ["factor", "element", "strides", "offset"])
def test_a_custom_kernel(fault, rows, dtype, script):
    x = torch.randn(rows + 2, 48).to(dtype)[2:, 1:40].T
    fails_until_mended(lambda: silu(x, fault), script)
    (kept,) = inputs_of(script)
    assert kept.equal(x) and (kept.stride(), kept.storage_offset()) == (x.stride(), x.storage_offset())


def test_a_nan_that_the_kernel_makes(script):
    x = torch.randn(100)
    traced_call(lambda: silu(x, "nan")).findings[0].write_reproducer(script)
    assert status(script) == 1
    with mended():
        assert status(script) == 0


def test_without_a_shadow(script):
    x = torch.randn(100)
    fails_until_mended(lambda: silu(x, "factor"), script, own_only=True)


def test_inputs_that_overlap_and_are_overwritten(script):
    x = torch.randn(9, 30)
    before = x.clone()
    fails_until_mended(lambda: (add_into(x[1:], x[:-1]), x)[1], script)
    target, source = inputs_of(script)
    assert target.equal(before[1:]) and source.equal(before[:-1])


def test_the_second_of_two_results(script):
    x = torch.randn(50, 6)
    fails_until_mended(lambda: moments(x), script)


def test_a_wrong_choice(script):
    x = torch.randn(200, 5)
    fails_until_mended(lambda: argmax(x), script)


def test_autocast_is_as_it_was(script):
    x = torch.randn(100)
    fails_until_mended(torch.autocast("cpu")(lambda: silu(x, "autocast")), script)


def test_backend_flags_are_as_they_were(script):
    x = torch.randn(100)
    with torch.backends.mkldnn.flags(enabled=False):
        traced_call(lambda: silu(x, "flag")).findings[0].write_reproducer(script)
    # Importing `op_db` freezes the flags of this process. The block puts back what the script sets.
    with _torch.flags_unfrozen(), torch.backends.mkldnn.flags(enabled=True):
        assert status(script) == 1


ATEN = {
    "sin": (lambda k, x: torch.sin(x, out=torch.empty_like(x)).mul_(k), lambda x: x.T.sin()),
    "sin_": (lambda k, x: torch.sin(x, out=x).mul_(k), lambda x: x.T.sin_()),
    "mm": (lambda k, x, y: torch.mm(x, y, out=x.new_empty(0)).mul_(k), lambda x: x @ x[:7].T),
    "cumsum_": (lambda k, x, dim: x.copy_(x.cumsum(dim) * k), lambda x: x.cumsum_(1)),
    "hypot": (
        lambda k, x, y: torch.hypot(x, y, out=x.new_empty(0)).mul_(k),
        lambda x: x.hypot(x[3].expand_as(x)),
    ),
}


@pytest.mark.parametrize("rows", [20, 500])
@pytest.mark.parametrize("name", ATEN)
def test_one_of_torchs_own_kernels(name, rows, script):
    kernel, call = ATEN[name]
    x = torch.randn(rows + 1, 30)[1:]
    before = x.clone()
    with wrong_aten(name, kernel):
        # The inputs change before the op's record is made.
        fails_until_mended(lambda: (call(x).clone(), x.zero_())[0], script)
    assert status(script) == 0
    assert inputs_of(script)[0].equal(before.T if "sin" in name else before)


def test_a_healthy_run_keeps_nothing():
    model, x = torch.nn.TransformerEncoderLayer(32, 4, 64), torch.randn(40, 8, 32)
    with precaudit.trace(model, quiet=True) as run, torch.autocast("cpu"):
        model(x).square().mean().backward()
    assert run.record.kept == []


def test_a_kernel_that_is_wrong_in_every_call_is_kept_once(script):
    x = torch.randn(100)
    run = traced_call(lambda: [silu(x * gain, "factor") for gain in range(1, 6)])
    assert len(run.record.kept) == 1 and run.findings[0].has_reproducer


def test_switched_off_the_file_holds_no_inputs(script, tmp_path):
    x = torch.randn(3000)
    for megabytes in (0, 1):
        traced_call(lambda: silu(x, "factor"), keep_mb=megabytes).save(tmp_path / "run.precaudit")
        assert (x.numpy().tobytes() in (tmp_path / "run.precaudit").read_bytes()) == bool(megabytes)


def test_over_the_budget_the_advice_works(script):
    x = torch.randn(400, 400)

    def fn():
        return silu(x, "factor")

    run = traced_call(fn, keep_mb=1)
    assert not any(kept.data for kept in run.record.kept)
    fails_until_mended(fn, script, **advised(run.findings[0], script))


def test_the_advice_names_the_call_that_overflowed(script, device):
    def fn():
        return [torch.full((4,), value, dtype=torch.float16, device=device).exp() for value in (1, 2, 12, 3)]

    options = advised(traced_call(fn).findings[0], script)
    traced_call(fn, **options).findings[0].write_reproducer(script)
    assert status(script) == 1 and inputs_of(script)[0].tolist() == [12] * 4
    assert inputs_of(script)[0].device.type == device


def test_a_nan_that_fp64_has_too_is_still_the_fault(script):
    def fn():
        return torch.tensor([-1.0, 2.0]).log()

    traced_call(fn, **advised(traced_call(fn).findings[0], script)).findings[0].write_reproducer(script)
    assert status(script) == 1


def test_a_right_op_at_an_origin_is_not_called_faulty(script):
    x = torch.randn(50)
    pair = F.gelu, lambda x: F.gelu(x, approximate="tanh")
    options = advised(precaudit.check_models(*pair, x), script)
    precaudit.check_models(*pair, x, **options).write_reproducer(script)
    assert status(script) == 0 and "computed what it was asked to" in script.read_text()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_op_of_a_healthy_step_passes_its_reproducer(dtype, script, device):
    from precaudit.records.reproducer.files import Reproducer

    layers = torch.nn.Conv1d(8, 8, 3, padding=1), torch.nn.BatchNorm1d(8)
    model = torch.nn.Sequential(*layers, torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0))
    model, x = model.to(device, dtype), torch.randn(24, 8, 32).to(device, dtype)

    def step(**options):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        optimizer.zero_grad()
        with precaudit.trace(model, quiet=True, **options) as run:
            model(x).log_softmax(-1).topk(3).values.mean().backward()
            optimizer.step()
        return run

    sites = {op.site for op in step().ops}
    kept = step(keep_inputs=list(sites)).record.kept
    assert {each.site for each in kept} == sites and [each.refusal for each in kept if each.refusal] == []
    for each in kept:
        Reproducer(each).write(script)
        assert (each.faulty, status(script)) == (False, 0), each.site


def test_what_torch_alone_cannot_repeat_is_refused(script):
    x = torch.randn(64, 64)

    def fn():
        with precaudit.precision("tf32"):
            return x @ x

    run = traced_call(fn, **advised(traced_call(fn).findings[0], script))
    with pytest.raises(UsageError, match="emulated tf32"):
        run.findings[0].write_reproducer(script)


def test_an_origin_that_is_no_op(script):
    diff = precaudit.check_models(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.randn(2, 4))
    with pytest.raises(UsageError, match="starting values"):
        diff.write_reproducer(script)


@pytest.mark.parametrize("options", [{"keep_inputs": "train.py"}, {"keep_inputs": 3}, {"keep_mb": -1}])
def test_bad_options(options):
    with pytest.raises(UsageError, match="keep"):
        precaudit.trace(**options)


@pytest.mark.cuda
def test_a_gpus_fault_is_kept_only_on_request(script):
    x = torch.randn(300, 40, device="cuda").T

    def fn():
        return silu(x, "factor")

    run = traced_call(fn)
    assert run.record.kept == []
    fails_until_mended(fn, script, **advised(run.findings[0], script))
    assert "cudnn.conv.fp32_precision" in script.read_text()
