"""The guard, which replays the step that stopped being finite."""

import random
import subprocess
import sys
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import autocast, data, loss_of, net
from compare_kit import BF16, Apply
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import precaudit
from precaudit import UsageError, _torch
from precaudit.experiments.parallel import ranks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def squash(x):
    grown = x.exp()
    return grown / (1 + grown)


EXP = squash.__code__.co_firstlineno + 1


def fragile(act=squash, device="cpu"):
    """Its BatchNorm comes after the activation, which a large input so reaches."""
    model = net(act=Apply(act), dropout=0.2)
    model.add_module("last", nn.BatchNorm1d(7))
    return model.to(device)


def guard(model, **options):
    return precaudit.guard(model, **{"folder": None, "quiet": True} | options)


def train(model, around, *, poisoned=(6,), called=None, loss_fn=loss_of, dtype=None, scaler=None, skip=False):
    device = next(model.parameters()).device.type
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = scaler or torch.amp.GradScaler(device, enabled=False)
    torch.manual_seed(1)
    random.seed(1)
    with around as value:
        for step in range(9):
            optimizer.zero_grad()
            for part in range(2):
                x, y = (t.to(device) for t in data(16, seed=2 * step + part))
                with autocast(dtype, device):
                    loss = loss_fn(called or model, (x * (1000 if step in poisoned and part else 1), y))
                assert not _torch.active_modes()
                if not (skip and not loss.isfinite()):
                    scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    state = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
    return value, [t.cpu().numpy().tobytes() for t in state] + [random.random()]


def first(guard):
    finding = guard.incidents[0].findings[0]
    return finding.kind, finding.site.op, finding.site.line, finding.site.step


def test_a_healthy_run_is_only_checked(device):
    model = fragile(device=device)
    found, state = train(model, guard(model), poisoned=())
    assert not found.incidents and found.checked == 18 and "no incident" in repr(found)
    assert state == train(fragile(device=device), nullcontext(), poisoned=())[1]
    assert not torch.overrides._get_current_function_mode_stack()


WAYS = {
    "plain": {},
    "autocast": {"dtype": BF16},
    "backward is skipped": {"skip": True},
    "checkpoint": {"act": lambda x: checkpoint(squash, x, use_reentrant=True)},
    "layer drop": {"act": lambda x: squash(x) * random.random()},
}


@pytest.mark.parametrize("way", WAYS)
def test_it_names_the_op_and_the_run_goes_on_with_its_bits(way, device):
    options = dict(WAYS[way])
    act = options.pop("act", squash)
    model = fragile(act, device)
    found, state = train(model, guard(model), **options)
    assert first(found) == ("overflow", "aten.exp", EXP, 6) and len(found.incidents) == 1
    assert found.incidents[0].findings[0].site.module == "act"
    assert state == train(fragile(act, device), nullcontext(), **options)[1]


@pytest.mark.parametrize("when", ["before", "inside"])
def test_a_compiled_model(when):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = fragile()

        def forward(self, x):
            return self.body(x)

    def run(guarded):
        torch.compiler.reset()
        model = Model()
        compile = partial(torch.compile, model, backend="aot_eager", fullgraph=True)
        compiled = [compile()] if when == "before" else []

        def called(x):
            compiled.append(compiled[0] if compiled else compile())
            return compiled[0](x)

        return train(model, guard(model) if guarded else nullcontext(), called=called)

    found, state = run(True)
    assert first(found) == ("overflow", "aten.exp", EXP, 6) and state == run(False)[1]
    assert any(node.fused for node in found.incidents[0].record.nodes.values())


def own_loss(model, batch):
    chances = model(batch[0]).mul(batch[0].abs().mean()).softmax(1)
    return -chances.log().gather(1, batch[1][:, None]).mean()


def test_a_loss_outside_the_model():
    model = net()
    found = train(model, guard(model), loss_fn=own_loss)[0]
    kind, op, line, step = first(found)
    assert op in ("aten.log", "aten._softmax") and step == 6 and kind != "not_reproduced"
    assert line - own_loss.__code__.co_firstlineno in (1, 2)


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad)


@pytest.mark.parametrize("between", [lambda x: x, Same.apply], ids=["noted", "out of sight"])
def test_a_gradient_that_fails_after_a_finite_loss(between):
    def root(x):
        return (x * (x.abs() < 100)).abs().sqrt()

    model = net(act=Apply(root))
    found = train(model, guard(model), loss_fn=lambda m, b: F.cross_entropy(between(m(b[0])), b[1]))[0]
    site = found.incidents[0].findings[0].site
    assert (site.phase, site.module, site.step) == ("backward", "act", 6)


def test_a_nan_in_the_data():
    model = net()
    found = train(
        model, guard(model), loss_fn=lambda m, b: loss_of(m, (b[0].half().float(), b[1])), poisoned=()
    )[0]
    assert not found.incidents
    model = net()
    found = train(model, guard(model), loss_fn=lambda m, b: loss_of(m, (b[0].mul(100).half().float(), b[1])))[
        0
    ]
    assert first(found)[3] == 6 and "input" in found.incidents[0].findings[0].problem


def test_the_steps_that_a_scaler_skips_are_routine_but_a_nan_loss_is_not():
    for poisoned in ((), (8,)):
        model, scaler = fragile(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
        found = train(model, guard(model), poisoned=poisoned, dtype=torch.float16, scaler=scaler)[0]
        assert scaler.get_scale() < 2.0**21 and [i.windows[0].start for i in found.incidents] == list(
            poisoned
        )


def test_a_replay_that_does_not_fail_says_so():
    model, calls = net(), iter(range(100))
    model.up.weight.register_hook(lambda grad: grad * torch.nan if next(calls) == 5 else grad)
    found = train(model, guard(model), poisoned=())[0]
    assert first(found)[::3] == ("not_reproduced", 2) and "did not fail" in str(found.incidents[0])


def test_incidents_are_bounded_printed_and_saved(tmp_path, capsys):
    model = net(act=Apply(squash))
    (tmp_path / "incident-step1.precaudit").write_text("older")
    around = guard(model, folder=tmp_path, max_incidents=2, quiet=False)
    found = train(model, around, poisoned=(1, 3, 5), skip=True)[0]
    assert (len(found.incidents), found.failed_steps) == (2, 3)
    assert [path.name for path in found.files] == ["incident-step1-2.precaudit", "incident-step3.precaudit"]
    assert precaudit.load(found.files[1]).findings == found.incidents[1].findings
    assert "in step 3, the loss is not finite" in capsys.readouterr().out


def test_a_frozen_teacher_keeps_its_fast_path():
    def losses(guarded):
        model = net()
        layer = nn.TransformerEncoderLayer(24, 2, 16, batch_first=True)
        teacher, padding = nn.TransformerEncoder(layer, 1).eval(), torch.arange(8).expand(2, 8) > 5
        with guard(model) if guarded else nullcontext():
            model(data()[0])
            with torch.no_grad():
                return teacher(data(16)[0].view(2, 8, 24), src_key_padding_mask=padding)

    assert torch.equal(losses(True), losses(False))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.calls, self.seen = torch.Generator().manual_seed(0), torch.zeros(()), []

    def forward(self, x):
        self.calls += 1
        self.seen.append(1)
        return squash(x) + torch.rand((), generator=self.generator) * self.calls * len(self.seen)


def test_the_replay_leaves_a_modules_own_state_alone():
    model = net(act=Stateful())
    found, state = train(model, guard(model), skip=True)
    assert first(found)[1] == "aten.exp" and state == train(net(act=Stateful()), nullcontext(), skip=True)[1]


def test_a_device_block_ends_and_lazy_modules_start():
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(7))
    with guard(model):
        model(data()[0])
        x = data()[0]
        with torch.device("meta"):
            model[1](x)
        assert torch.zeros(1).is_cpu


def test_a_nan_metric_is_no_incident_and_its_batches_are_not_kept():
    model, batches = net(), []
    with guard(model) as found:
        loss_of(model, data()).backward()
        for _ in range(200):
            x = data()[0]
            batches.append(weakref.ref(x))
            model(x)[:0].mean()
        assert sum(ref() is not None for ref in batches) < 20
    assert not found.incidents


def test_two_scaled_losses_are_routine():
    model, scaler = net(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    with guard(model) as found:
        with autocast(torch.float16):
            losses = [scaler.scale(loss_of(model, data(seed=seed))) for seed in range(2)]
        for loss in losses:
            loss.backward()
    assert not model.up.weight.grad.isfinite().all() and not found.incidents


def test_first_use_leaves_pythons_generator_alone():
    code = "import random, precaudit; s = random.getstate(); precaudit.guard; assert s == random.getstate()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_beside_windows():
    model = fragile()
    with precaudit.trace(model, quiet=True, start=20) as run:
        found = train(model, guard(model))[0]
    assert first(found) == ("overflow", "aten.exp", EXP, 6) and not run.ops


def one_rank_fails():
    def run(guarded):
        model = fragile()
        ddp = DDP(model)
        return train(
            model, guard(ddp) if guarded else nullcontext(), called=ddp, poisoned=(6,) * dist.get_rank()
        )

    found, state = run(True)
    assert state == run(False)[1]
    return found.incidents[0]


def test_ddp():
    with ranks.started(2, "gloo", 120) as group:
        innocent, guilty = (incident.findings[0] for incident in group.run(one_rank_fails))
    assert (guilty.kind, guilty.site.line, guilty.site.step, guilty.site.rank) == ("overflow", EXP, 6, 1)
    assert (innocent.kind, innocent.site.step) == ("not_reproduced", 6) and "another rank" in innocent.problem


def test_misuse(tmp_path):
    (tmp_path / "file").touch()
    for options, said in [({"max_incidents": 0}, "positive"), ({"folder": tmp_path / "file"}, "no folder")]:
        with pytest.raises(UsageError, match=said):
            precaudit.guard(net(), **options)
    with pytest.raises(UsageError, match="not function"):
        precaudit.guard(net)
    with guard(net()) as unused:
        pass
    assert "nothing was checked" in repr(unused)


def test_a_backward_pass_without_values_is_no_incident():
    with precaudit.guard(net(), quiet=True) as guard, torch.device("meta"):
        nn.Linear(8, 4)(torch.randn(2, 8)).sum().backward()
    assert not guard.incidents


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_huge_true_value_raises_no_warning_of_numpys(tmp_path):
    model = nn.Linear(1, 4)
    nn.init.ones_(model.weight)
    with precaudit.guard(model, folder=tmp_path) as guard:
        model(torch.full((2, 1), 600.0)).exp().mean().backward()
    assert guard.incidents[0].findings[0].kind == "overflow"


class Holding(nn.Module):
    def __init__(self, weight, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(weight), use

    def forward(self, factor):
        return self.use(self.weight).sum() * factor


UNUSUAL = {
    "sparse gradient": (lambda w: w, lambda w: nn.functional.embedding(torch.tensor([1, 1]), w, sparse=True)),
    "fp8": (lambda w: w.to(torch.float8_e4m3fn), lambda w: w.float()),
    "complex": (lambda w: w * 1j, lambda w: w.conj().abs()),
    "coo": (lambda w: w.to_sparse(), lambda w: torch.sparse.mm(w, torch.ones(4, 4))),
    "csr": (lambda w: w.to_sparse_csr(), lambda w: torch.sparse.mm(w, torch.ones(4, 4))),
    "jagged": (lambda w: torch.nested.nested_tensor([w, w[:2]], layout=torch.jagged), lambda w: w.values()),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_every_tensor_that_torch_trains(kind):
    make, use = UNUSUAL[kind]
    model = Holding(make(torch.randn(4, 4)), use)
    with precaudit.guard(model, folder=None, quiet=True) as guard:
        model(1.0).backward()
        model.zero_grad()
        loss = model(1.0)
        loss.backward(torch.full_like(loss, torch.nan))
    assert guard.checked == 2 and [incident.record.incident for incident in guard.incidents] == ["a gradient"]


@pytest.mark.parametrize("defined_inside", [False, True])
def test_a_subclass_of_the_scaler_that_calls_none_of_its_methods(defined_inside):
    def define():
        class Own(torch.amp.GradScaler):
            def scale(self, outputs):
                return outputs * self.get_scale()

        return Own("cpu", init_scale=2.0**30)

    model, scaler = net(), None if defined_inside else define()
    with precaudit.guard(model, folder=None, quiet=True) as guard:
        scaler = scaler or define()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.ones(24)).float().sum()
        scaler.scale(loss).backward()
    assert not model.up.weight.grad.isfinite().all() and guard.checked == 1 and not guard.incidents
    assert not hasattr(type(scaler).scale, "__wrapped__")
