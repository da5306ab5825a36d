"""Any step that fits on a device can be traced, and gets the verdict that it would with room to spare."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import standin
import torch
from cuda_kit import (
    reasons,
    standin_only,
    token_loss,
    train,
    transformer,
)
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

import precaudit
from precaudit.capture import session
from precaudit.capture.shadow import room

pytestmark = pytest.mark.cuda


class Full(TorchDispatchMode):
    """Below the tracer, a device on which an op finds no memory while a shadow is alive."""

    def __init__(self, op, late=True):
        super().__init__()
        self.op, self.late, self.shadow = op, late, lambda: None

    def fill_with_the_shadow_of(self, tensor):
        self.shadow = weakref.ref(session.active().provenance.memory.state(tensor).buffer.data)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        fails = func.overloadpacket is self.op and self.shadow() is not None
        result = None if fails and not self.late else func(*args, **(kwargs or {}))
        if fails:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result


@pytest.mark.parametrize("name", ["exp", "rand_like", "empty_like"])
def test_the_shadows_give_way_to_an_op_that_finds_no_memory(name):
    def work(x):
        torch.manual_seed(0)
        return getattr(torch, name)(x)

    source = torch.randn(64, device="cuda")
    with Full(getattr(torch.ops.aten, name)) as full, precaudit.trace(quiet=True) as run:
        x = source / 3
        full.fill_with_the_shadow_of(x)
        found = work(x)
        assert run.shadow(precaudit.watch("later", x * 2)).equal(source.double() / 3 * 2)
    assert name == "empty_like" or found.equal(work(x))
    assert not reasons(run) and not run.record.observations[-1].taint


@standin_only  # cuDNN has another op
@pytest.mark.parametrize("late", [False, True], ids=["at_once", "after_writing"])
def test_running_statistics_are_never_updated_twice(late):
    norm, x = nn.BatchNorm1d(4, momentum=0.5).cuda(), torch.ones(8, 4, device="cuda")
    with Full(torch.ops.aten.native_batch_norm, late) as full, precaudit.trace(quiet=True):
        full.fill_with_the_shadow_of(other := x / 3)
        with pytest.raises(torch.OutOfMemoryError) if late else nullcontext():
            norm(x)
    assert norm.running_mean.tolist() == [0.5] * 4 and other.is_cuda


@standin_only
@pytest.mark.parametrize("limit", [40_000, 80_000, 300_000])
def test_no_memory_for_the_trace_raises_nothing(limit):
    def work(model, tokens):
        train(model, tokens, optimizer=torch.optim.AdamW(model.parameters()), dtype=torch.float16)
        copy.deepcopy(model)
        return token_loss(model, tokens).item()

    model, tokens = transformer()
    with standin.out_of_memory(limit), precaudit.trace(model, quiet=True) as run:
        found = work(model, tokens)
    assert found == work(*transformer())
    assert not [finding for finding in run.findings if finding.severity == "error"]
    assert not reasons(run)


def language_model(gelu="none"):
    model, _ = transformer(gelu)
    return model, torch.randint(50, (32, 48)).cuda(), token_loss


def convolutional(gelu="none"):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.GELU(gelu),
        nn.Conv2d(16, 16, 3),
        nn.BatchNorm2d(16),
    ]
    model = nn.Sequential(
        *layers, nn.SiLU(inplace=True), nn.Dropout(0.1), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(1024, 50)
    )
    return model.cuda(), torch.randn(16, 3, 20, 20).cuda(), lambda model, x: model(x).logsumexp(1).mean()


def step(model, batch, loss_fn, dtype):
    torch.manual_seed(1)
    train(model, batch, loss_fn, dtype=dtype, optimizer=torch.optim.AdamW(model.parameters(), fused=True))


def within(limit, build, dtype=None, gelu="none"):
    """Two traced steps with little memory. They must give the bits of untraced ones."""
    plain, *rest = build(gelu)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step(plain, *rest, dtype)
    needed = torch.cuda.max_memory_allocated() - before
    model, *rest = build(gelu)
    with LIMITS[limit](needed), precaudit.trace(model, quiet=True) as run:
        step(model, *rest, dtype)
    assert all(map(torch.equal, model.state_dict().values(), plain.state_dict().values()))
    return run


LIMITS = {
    "none": lambda needed: nullcontext(),
    "three quarters full": lambda needed: standin.memory_of(torch.cuda.memory_allocated() + needed * 4 // 3),
    "no large shadow fits": lambda needed: standin.out_of_memory(600_000),
}


@standin_only
@pytest.mark.parametrize("limit", ["three quarters full", "no large shadow fits"])
@pytest.mark.parametrize("build", [language_model, convolutional])
def test_a_full_device_changes_no_verdict(build, limit):
    roomy, full = within("none", build), within(limit, build)
    narrow, changed = within(limit, build, torch.float16), within(limit, build, gelu="tanh")
    assert not reasons(full) + reasons(narrow) + reasons(changed)
    assert [op.total.rel for op in full.ops] == pytest.approx(
        [op.total.rel for op in roomy.ops], rel=1e-4, abs=1e-12
    )
    assert precaudit.compare(roomy, full).verdict == "identical"
    assert precaudit.compare(full, narrow).verdict == "reduced_precision"
    found = precaudit.compare(full, changed)
    assert found.verdict == "different_math" and found.origin.op == "aten.gelu"


def compiled(gelu="none", *, whole=True, backend="aot_eager"):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(64, 64), nn.GELU(gelu)) for _ in range(6)]
    model = nn.Sequential(*layers).cuda()
    run = [
        torch.compile(lambda x, part=part: part(x), backend=backend)
        for part in ([model] if whole else layers)
    ]

    def loss(_, x):
        for part in run:
            x = part(x)
        return x.square().mean()

    return model, torch.randn(8192, 64).cuda(), loss


@standin_only
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "layer by layer"])
def test_a_compiled_step_that_fills_the_device(whole):
    """Its kernels cannot be tried again, and its reference keeps as many activations as it does."""
    torch.compiler.reset()
    build = partial(compiled, whole=whole)
    roomy, full = within("none", build), within("three quarters full", build)
    assert not reasons(full) and any(node.fused for node in full.record.nodes.values())
    assert [op.total.rel for op in full.ops] == pytest.approx([op.total.rel for op in roomy.ops], rel=1e-4)
    assert precaudit.compare(roomy, full).verdict == "identical"


@standin_only
def test_a_wrong_compiled_gradient_that_there_is_no_room_to_judge_is_listed():
    def too_large(graph, _):
        return make_boxed_func(lambda *args: [g if g is None else g * 1.01 for g in graph(*args)])

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=too_large)
    build = partial(compiled, whole=False, backend=backend)
    roomy, full = within("none", build), within("three quarters full", build)
    assert "miscompiled" in {finding.kind for finding in roomy.findings}
    assert any("no memory" in reason for reason in reasons(full))


def test_a_compiled_graph_that_refuses_hooks_on_saved_tensors():
    def slope(x, w):
        return torch.func.grad(lambda x: (x * w).sin().sum())(x)

    torch.compiler.reset()
    x, w = torch.randn(8).cuda(), torch.randn(8).cuda().requires_grad_()
    with precaudit.trace(quiet=True) as run:
        torch.compile(slope, backend="aot_eager", fullgraph=True)(x, w).sum().backward()
    assert not reasons(run) and not run.findings


@standin_only
def test_shadows_leave_before_the_device_is_full():
    """cuDNN allocates where no op can be tried again."""
    x, kept = torch.randn(1 << 16, device="cuda"), []
    gc.collect()
    capacity = torch.cuda.memory_allocated() * 4 + 200 * x.nbytes
    with standin.memory_of(capacity), precaudit.trace(quiet=True) as run:
        while torch.cuda.memory_allocated() + 3 * x.nbytes < 0.78 * capacity and len(kept) < 100:
            kept.append(x / (3 + len(kept)))
        with standin.behind_the_dispatcher():
            torch.empty(capacity // 5, dtype=torch.uint8, device="cuda")
        assert len(kept) == 100 and run.shadow(kept[0]).equal(x.double() / 3)
    assert not reasons(run)


@standin_only
def test_an_op_in_place_finds_room_that_its_own_shadows_had_taken():
    class WithScratch(TorchDispatchMode):
        """As `index_put_` sorts its indices."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten.mul_ and args[0].dtype is torch.float32:
                torch.empty_like(args[0])
            return func(*args, **(kwargs or {}))

    x = torch.randn(1 << 22, device="cuda")
    before = x.cpu().double()
    gc.collect()
    limited = standin.memory_of(torch.cuda.memory_allocated() + x.nbytes * 5 // 2)
    with limited, WithScratch(), precaudit.trace(quiet=True) as run:
        assert run.shadow(x.mul_(0.1)[:1000]).cpu().equal(before[:1000] * 0.1)
    assert not reasons(run)


@standin_only
@pytest.mark.parametrize("limit", ["three quarters full", "no large shadow fits"])
def test_with_the_host_full_too_the_shadows_are_given_up(limit, monkeypatch):
    monkeypatch.setattr(room, "_free_on_the_host", lambda: 0)
    run = within(limit, language_model)
    assert any("both ran out of memory" in reason for reason in reasons(run))
    assert precaudit.compare(run, within("none", language_model, torch.bfloat16)).verdict == "undetermined"


def test_a_weight_keeps_its_shadow_if_room_is_made_just_before_its_update():
    class MakingRoom(TorchDispatchMode):
        """As another thread may, or the op's own next operand."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten.add_ and args[0].dtype is torch.float32:
                session.active().provenance.room.spill()
            return func(*args, **(kwargs or {}))

    weight = torch.randn(64, device="cuda")
    before = weight.double()
    with MakingRoom(), precaudit.trace(quiet=True) as run:
        weight.exp()  # which leaves a shadow that equals the real values
        assert run.shadow(weight.add_(0.1)).equal(before + 0.1)


CALLS = [0]


@torch.library.custom_op("memory_tests::with_scratch", mutates_args=())
def with_scratch(x: torch.Tensor) -> torch.Tensor:
    CALLS[0] += 1
    torch.empty(SCRATCH, dtype=torch.uint8, device=x.device)
    return x * 3


SCRATCH = 6 << 20


@standin_only
def test_another_librarys_op_starts_again_from_the_state_that_it_had():
    x, CALLS[0] = torch.randn(1 << 18, device="cuda"), 0
    gc.collect()
    with (
        standin.memory_of(torch.cuda.memory_allocated() + SCRATCH + 3 * x.nbytes),
        precaudit.trace(quiet=True) as run,
    ):
        y = x / 3
        z = with_scratch(y[:8])
    assert CALLS == [1] and z.equal(y[:8] * 3) and not reasons(run)
