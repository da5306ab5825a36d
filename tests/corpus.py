"""Pairs of programs in which rounding gets into the shadows, each with the answer that holds by construction.

The corpus is frozen: pairs may be added, and no answer is ever changed to suit the code.
"""

import bisect
import copy
import functools
import io
import math
import operator
import re
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from common import autocast, data, fit, loss_of, net, traced_call, traced_fit
from compare_kit import BF16, Apply
from torch import nn

import precaudit

FP32, FP16 = torch.float32, torch.float16

ROUNDING = ("identical", "reduction_order", "reduced_precision")
ORDER = ("identical", "reduction_order")
PRECISION = ("reduced_precision",)
BUG = ("different_math",)
INPUTS = ("different_inputs",)


class Pair(NamedTuple):
    a: Callable
    b: Callable
    truth: tuple[str, ...]
    """The verdicts that are right."""
    settled: bool
    """`check_runs` has to find the truth. Otherwise it too may answer `undetermined`."""


PAIRS: dict[str, Pair] = {}


def add(name, run, ours, theirs, truth, *, settled=True):
    """Run a is `run(*ours)`, and run b is `run(*theirs)`."""
    assert name not in PAIRS
    PAIRS[name] = Pair(partial(run, *ours), partial(run, *theirs), truth, settled)


def uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def called(function, *arguments):
    return traced_call(lambda: function(*arguments))


def trained(dtype=None, loss=F.cross_entropy, before=None, after=None, kind=torch.optim.AdamW, **options):
    """Two steps. `before` and `after` are given the model around each update."""
    model, (x, y) = net(), data()
    optimizer = kind(model.parameters(), **{"lr": 1e-2, **options})
    with precaudit.trace(model, quiet=True) as run:
        for _ in range(2):
            optimizer.zero_grad()
            with autocast(dtype):
                out = model(x)
            value = loss(out.float(), y)
            value.backward()
            value.item()
            if before:
                before(model)
            optimizer.step()
            if after:
                after(model)
    return run


def add_training(name, ours, theirs, truth, **more):
    add(name, lambda options: trained(**options), [ours], [theirs], truth, **more)


def with_activation(activation, dtype):
    return traced_fit(net(act=Apply(activation)), data(), dtype=dtype)


# ---- one number, spelled in many ways in Python

NEAR_THREE = uniform(4096) / 3 - uniform(4096).mean() / 3 + 3.005
"""In bf16 its mean is 3."""


def in_tensors(x):
    return x * (x.mean() - 3.0)


def by_a_difference(x):
    return x * (x.mean().item() - 3.0)


def by_a_sum(x, offset=-3.0):
    mean = x.mean().item()
    return x * (mean + offset)


def by_a_function(x):
    return x * operator.sub(float(x.mean()), 3.0)


def multiplied_out(x):
    mean = x.mean().item()
    return x * mean - x * 3.0


def by_a_string(x):
    return x * (float(f"{x.mean().item()!r}") - 3.0)


def by_a_list(x):
    values = x.tolist()
    return x * (math.fsum(values) / len(values) - 3.0)


def by_a_dictionary(x):
    kept = {}
    kept.update(mean=x.mean().item())
    return x * (next(iter(kept.values())) - 3.0)


def by_a_new_tensor(x):
    return x * (torch.tensor(x.mean().item(), dtype=x.dtype) - 3.0)


def by_assignment(x):
    shift = torch.zeros_like(x)
    shift[:] = x.mean().item() - 3.0
    return x * shift


def by_its_text(x):
    return x * (float(str(x.mean().float()).removeprefix("tensor(").rstrip(")")) - 3.0)


def by_a_list_as_text(x):
    text = f"{[x.mean()]}"
    return x * (float(re.findall(r"\d\.\d*", text)[0]) - 3.0)


class Log:
    def write(self, value):
        self.written = value


def by_getattr(x, name="written"):
    log = Log()
    log.write(x.mean().item())
    return x * (getattr(log, name) - 3.0)


def by_locals(x):
    mean = x.mean().item()
    return x * (locals()["mean"] - 3.0)


def by_an_assertion(x):
    try:
        assert x.mean().item() > 3.004
    except AssertionError:
        return x * 3
    return x * 2


def by_a_table(x):
    return (x * 3, x * 2)[bisect.bisect([3.004], x.mean().item())]


SPELLINGS = (
    in_tensors,
    by_a_difference,
    by_a_sum,
    by_a_function,
    multiplied_out,
    by_a_string,
    by_a_list,
    by_a_dictionary,
    by_a_new_tensor,
    by_assignment,
)
"""All compute `x * (x.mean() - 3)`."""


def spelled(function, dtype, factor=1.0):
    return traced_call(lambda: function(NEAR_THREE.to(dtype)) * factor)


for spelling in (
    *SPELLINGS,
    by_a_table,
    by_an_assertion,
    by_its_text,
    by_a_list_as_text,
    by_getattr,
    by_locals,
):
    add(spelling.__name__, spelled, [spelling, FP32], [spelling, BF16], PRECISION)
    add(f"{spelling.__name__}, with a bug", spelled, [spelling, FP32], [spelling, BF16, 1.0001], BUG)
add("equal reads, used otherwise", spelled, [by_a_sum, BF16], [multiplied_out, BF16], ORDER)


def by_its_norm(change, reorder, read):
    x = uniform(1_000_000)
    return traced_call(lambda: x * change(read(reorder(x).norm())))


def flipped(x):
    return x.flip(0)


for name, change in {"inverse": lambda n: 1 / n, "square": lambda n: n**2}.items():
    theirs = [change, flipped, float]
    add(f"the {name} of a norm", by_its_norm, [change, torch.clone, float], theirs, ORDER)
    add(
        f"the {name} of a norm, against tensors",
        by_its_norm,
        [change, torch.clone, torch.clone],
        theirs,
        ORDER,
    )


def cancelled(total):
    values = uniform(1000)
    near = round(values.double().sum().item(), 3)
    return traced_call(lambda: values * (total(values).item() - near))


def in_blocks(values):
    return values.view(10, 100).cumsum(1)[:, -1].flip(0).cumsum(0)[-1]


add("cancellation in Python", cancelled, [torch.sum], [in_blocks], ORDER)


def by_a_narrow_norm(dtype):
    x = uniform(1000)
    return traced_call(lambda: x / (1 + x.to(dtype).norm().item()))


add("a narrow format behind a number", by_a_narrow_norm, [FP32], [BF16], PRECISION)


def beside_a_read(dtype, gain):
    x = uniform(1000)
    return traced_call(lambda: (x.to(dtype).sum().item(), x * gain)[1])


CHANCE = round(0.5 * uniform(1000).bfloat16().sum().item() / uniform(1000).sum().item(), 6)
add("a constant beside equal reads", beside_a_read, [BF16, 1.0], [BF16, 1.0001], BUG)
add("a constant that fits a read by chance", beside_a_read, [FP32, 0.5], [BF16, CHANCE], BUG)


def halved_after_a_read(dtype):
    """In bf16 the number that is read equals the literal."""
    x = uniform(1000) - uniform(1000).mean() + 0.5005

    def program():
        y = x / x.to(dtype).mean().item()
        return y * 0.5

    return traced_call(program)


add("a literal that equals a read", halved_after_a_read, [FP32], [BF16], PRECISION)


def rescaled(rescale, factor, dtype):
    model = nn.Sequential(net(), Apply(rescale), Apply(lambda x: torch.tanh(x * factor)))
    return traced_fit(model, data(), dtype=dtype)


def by_its_spread(x):
    return x / x.detach().std()


def by_its_spread_in_python(x):
    return x / x.detach().std().item()


plain = [by_its_spread, 1, None]
add("a number comes back unchanged", rescaled, plain, [by_its_spread_in_python, 1, BF16], PRECISION)
add("a bug after an unchanged number", rescaled, plain, [by_its_spread_in_python, 1.0001, BF16], BUG)


def by_a_statistic(statistic, dtype):
    return with_activation(lambda h: h / statistic(h.float()).item(), dtype)


add("a statistic that only Python reads", by_a_statistic, [torch.std, None], [torch.std, BF16], PRECISION)
add(
    "a bug in what only Python reads",
    by_a_statistic,
    [torch.std, None],
    [partial(torch.std, correction=0), BF16],
    BUG,
)


def normalised(out, y):
    loss = F.cross_entropy(out, y)
    return loss / round(loss.item(), 5)


def by_a_size(out, y):
    return F.cross_entropy(out, y) / len(out.detach().unique())


def easiest_half(out, y):
    losses = F.cross_entropy(out, y, reduction="none")
    chosen = torch.tensor(np.argsort(losses.detach().numpy())[:32].tolist())
    return losses[chosen] @ torch.linspace(0, 0.1, 32)


for loss in (normalised, by_a_size, easiest_half):
    add_training(loss.__name__, {"loss": loss}, {"loss": loss, "dtype": BF16}, PRECISION)

# ---- constants that were rounded before the shadow saw them


def by_a_constant(constant, total):
    x = uniform(1000)
    return traced_call(lambda: total(x * constant()))


add(
    "a constant in a tensor",
    by_a_constant,
    [lambda: 0.1, torch.sum],
    [lambda: torch.tensor(0.1), lambda x: x.cumsum(0)[-1] * 1.0],
    ORDER,
)
add(
    "another constant in a tensor",
    by_a_constant,
    [lambda: 0.1, flipped],
    [lambda: torch.tensor(0.11), flipped],
    BUG,
)


def by_a_width(width, dtype):
    return with_activation(lambda h: h / torch.tensor(width**0.5, dtype=h.dtype), dtype)


add("a constant in the activations' format", by_a_width, [48, None], [48, BF16], PRECISION)
add("another constant in that format", by_a_width, [48, None], [50, BF16], BUG)


def with_a_table(brought):
    x, table = uniform(50, 1000), torch.arange(1000.0).mul(0.01).sin()
    if brought:
        return traced_call(lambda: x @ table)
    return traced_call(lambda: (x * torch.arange(1000.0).mul(0.01).sin()).flip(1).sum(1))


add("a table from before the trace", with_a_table, [True], [False], ORDER, settled=False)


def by_numpys_root(square):
    scale = float(1 / np.sqrt(np.float32(square)))
    return {"dtype": BF16, "loss": lambda out, y: F.cross_entropy(out * scale, y)}


by_the_root = {"loss": lambda out, y: F.cross_entropy(out / math.sqrt(3), y)}
add_training("a constant from NumPy's fp32", by_the_root, by_numpys_root(3), PRECISION, settled=False)
add_training("another constant from NumPy", by_the_root, by_numpys_root(3.001), BUG)


def at_a_rate(lr, parts):
    model = net()
    return traced_fit(model, data(), parts=parts, optimizer=torch.optim.SGD(model.parameters(), lr))


add("a learning rate in a tensor", at_a_rate, [0.01, 1], [torch.tensor(0.01), 2], ORDER, settled=False)


def by_a_setting(setting):
    x = uniform(1000)
    return traced_call(lambda: x * float(setting))


add("a setting in bf16", by_a_setting, [0.1], [torch.tensor(0.1, dtype=BF16)], PRECISION, settled=False)

# ---- optimizers, clipping and schedules


def optimized(kind, options, dtype=None, parts=1):
    model = net()
    optimizer = kind(model.parameters(), **options)
    return traced_fit(model, data(), steps=3, dtype=dtype, parts=parts, optimizer=optimizer)


ASGD, ADAFACTOR = torch.optim.ASGD, torch.optim.Adafactor
for kind in (ASGD, ADAFACTOR):
    sides = ([kind, {"lr": 0.01, "foreach": foreach}] for foreach in (False, True))
    add(f"{kind.__name__}, one by one and foreach", optimized, *sides, ORDER)
add("Adafactor, accumulated", optimized, [ADAFACTOR, {}], [ADAFACTOR, {}, None, 4], ORDER)
add("Adafactor in bf16", optimized, [ADAFACTOR, {}], [ADAFACTOR, {}, BF16], PRECISION)
add("Adafactor's decay", optimized, [ADAFACTOR, {}], [ADAFACTOR, {"beta2_decay": -0.79}, BF16], BUG)


def with_lbfgs(dtype, lr):
    model, batch = net(), data()
    optimizer = torch.optim.LBFGS(model.parameters(), lr, max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        with autocast(dtype):
            loss = loss_of(model, batch)
        loss.backward()
        return loss

    with precaudit.trace(model, quiet=True) as run:
        optimizer.step(closure)
    return run


add("L-BFGS in bf16", with_lbfgs, [None, 1.0], [BF16, 1.0], PRECISION)
add("L-BFGS at another rate", with_lbfgs, [None, 1.0], [BF16, 0.9], BUG)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def clip_by(norm_of, limit=0.1):
    def by_hand(model):
        norm = norm_of([p.grad for p in model.parameters()])
        for p in model.parameters():
            p.grad *= limit / (norm + 1e-6)

    return by_hand


def in_python(grads):
    return math.sqrt(sum(g.square().sum().item() for g in grads))


def in_numpy(grads):
    return float(np.linalg.norm(np.concatenate([g.numpy().ravel() for g in grads])))


for norm_of in (in_python, in_numpy):
    name, settled = f"clipping {norm_of.__name__}", norm_of is in_python  # NumPy computes in fp32
    add_training(name, {"before": clip}, {"before": clip_by(norm_of)}, ORDER, settled=settled)
    narrow = {"dtype": BF16, "before": clip_by(norm_of)}
    add_training(f"{name}, bf16", {"before": clip}, narrow, PRECISION, settled=settled)
    add_training(f"{name}, in both", {"before": clip_by(norm_of)}, narrow, PRECISION)
    add_training(f"{name}, further", {"before": clip}, narrow | {"before": clip_by(norm_of, 0.15)}, BUG)


def clipped_for_three_steps(last_rate, options):
    model, by_hand = net(), clip_by(in_python)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    optimizer.register_step_pre_hook(lambda *_: by_hand(model))
    with precaudit.trace(model, quiet=True) as run:
        fit(model, data(), steps=2, optimizer=optimizer, **options)
        optimizer.param_groups[0]["lr"] = last_rate
        fit(model, data(), optimizer=optimizer, **options)
    return run


add("clipping, accumulated", clipped_for_three_steps, [0.05, {}], [0.05, {"parts": 4}], ORDER)
add("clipping, then another rate", clipped_for_three_steps, [0.05, {}], [0.0501, {"dtype": BF16}], BUG)


def log_a_norm(model):
    in_python([p.grad for p in model.parameters()])


add_training(
    "another epsilon beside a logged norm",
    {"before": log_a_norm},
    {"before": log_a_norm, "dtype": BF16, "eps": 2e-8},
    BUG,
)


def with_a_scaler(enabled, lr=1e-3, fused=False):
    """Its first step overflows in fp16."""
    model, scaler = net(), torch.amp.GradScaler("cpu", 2.0**22, backoff_factor=2**-10, enabled=enabled)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=fused)
    with precaudit.trace(model, quiet=True) as run:
        for _ in range(3):
            optimizer.zero_grad()
            with autocast(FP16 if enabled else None):
                loss = loss_of(model, data())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return run


add("a skipped update", with_a_scaler, [False], [True], PRECISION)
add("a skipped fused update", with_a_scaler, [False, 1e-3, True], [True, 1e-3, True], PRECISION)
add("a skipped update and another rate", with_a_scaler, [False, 2e-3], [True], BUG)

# ---- branches


def reacting(react, dtype, steps=2, lr=0.05):
    model, batch = net(), data()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    after_backward = react(optimizer)
    with precaudit.trace(model, quiet=True) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            with autocast(dtype):
                loss = loss_of(model, batch)
            loss.backward()
            after_backward(loss.detach())
            optimizer.step()
    return run


def between_the_first_losses():
    with autocast(BF16):
        narrow = loss_of(net(), data()).item()
    return (loss_of(net(), data()).item() + narrow) / 2


def halve(optimizer):
    optimizer.param_groups[0]["lr"] /= 2


def on_the_line(loss, limit, optimizer):
    if loss.item() > limit:
        halve(optimizer)


def through_a_name(loss, limit, optimizer):
    value = float(loss)
    if limit <= value:
        halve(optimizer)


def as_a_tensor(loss, limit, optimizer):
    if loss > limit:
        halve(optimizer)


def by_sorting(loss, limit, optimizer):
    order = [torch.tensor(limit, dtype=torch.float64), loss]
    order.sort(key=lambda value: value.item())
    if order[1] is loss:
        halve(optimizer)


def branching(branch, dtype):
    limit = between_the_first_losses()
    return reacting(lambda optimizer: lambda loss: branch(loss, limit, optimizer), dtype)


for branch in (on_the_line, through_a_name, as_a_tensor, by_sorting):
    add(f"a threshold {branch.__name__}", branching, [branch, None], [branch, BF16], PRECISION)


def on_a_plateau(dtype, factor=0.1):
    """In bf16 the loss stands still, since the weights' casts do not change."""

    def react(optimizer):
        settings = {"factor": factor, "patience": 0, "threshold": 0, "eps": 0}
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **settings)
        return lambda loss: scheduler.step(loss.item())

    return reacting(react, dtype, steps=6, lr=1e-5)


add("a plateau that only one run sees", on_a_plateau, [None], [BF16], PRECISION)


def scheduled(halving, dtype):
    def react(optimizer):
        log = []

        def after_backward(loss):
            log.append(loss.item())
            if halving and len(log) > 2:
                halve(optimizer)

        return after_backward

    return reacting(react, dtype, steps=4)


add("another schedule beside a log", scheduled, [False, None], [True, BF16], BUG)


def solving(settled, dtype):
    def solve(h):
        z = h * 0
        for _ in range(12):
            z, last = torch.tanh(0.1 * z + h), z
            if settled(z, last):
                break
        return z

    return with_activation(solve, dtype)


for settled in (torch.equal, torch.allclose):
    add(f"a loop that ends by {settled.__name__}", solving, [settled, None], [settled, BF16], PRECISION)


def doubled_if_beyond(sign, ahead, dtype):
    """With `ahead`, both runs have computed all their results before the branch."""
    limit, model = between_the_first_losses(), net()
    with precaudit.trace(model, quiet=True) as run, autocast(dtype):
        loss = loss_of(model, data())
        doubled = loss * 2 if ahead else None
        if sign * loss.item() > sign * limit:
            loss = doubled if ahead else loss * 2
        precaudit.watch("loss", loss)
    return run


for sign in (1, -1):
    for ahead in (False, True):
        name = f"a last branch, sign {sign}, ahead {ahead}"
        add(name, doubled_if_beyond, [sign, ahead, None], [sign, ahead, BF16], PRECISION)


def keeping_the_best(dtype, decay):
    model, best = net(), math.inf
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, weight_decay=decay)
    with precaudit.trace(model, quiet=True) as run:
        with autocast(dtype):
            loss = loss_of(model, data())
        if loss.item() < best:
            best = loss.item()
        loss.backward()
        optimizer.step()
    return run


add("another decay beside the best loss", keeping_the_best, [None, 0.01], [BF16, 0.02], BUG)

# ---- choices


def looked_up(dtype):
    scores, table = torch.tensor([[1.0, 1.001]]), uniform(2, 50)
    return traced_call(lambda: table[scores.to(dtype).argmax().item()] * 2)


add("an index that Python reads", looked_up, [FP32], [BF16], PRECISION)


def masked(dtype, limit=0.3, first=0):
    x = uniform(5000)
    return traced_call(lambda: x[first:][x[first:].to(dtype) > limit].sum())


add("a mask that sets a shape", masked, [FP32], [BF16], PRECISION)
add("another mask", masked, [FP32], [BF16, 0.4], BUG)
add("a mask on another slice", masked, [FP32], [BF16, 0.3, 1], BUG)


class SortedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.experts = nn.Linear(24, 8), nn.ModuleList(nn.Linear(24, 7) for _ in range(8))

    def forward(self, x):
        choice = self.router(x).argmax(1)
        order = choice.argsort(stable=True)
        groups = x[order].split(torch.bincount(choice, minlength=8).tolist())
        outputs = [expert(rows) for expert, rows in zip(self.experts, groups, strict=True)]
        return torch.cat(outputs)[order.argsort()]


def routed(dtype, parts):
    return traced_fit(SortedExperts(), data(2048), dtype=dtype, parts=parts)


add("counts that split a tensor", routed, [None, 1], [BF16, 1], PRECISION)
add("counts that split a tensor, accumulated", routed, [None, 1], [BF16, 2], PRECISION)


def sampled(draw, dtype, temperature=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(200, 32), nn.Tanh(), nn.Linear(32, 200))

    def sample():
        ids, scores = torch.arange(200), []
        for _ in range(4):
            with autocast(dtype):
                logits = model(ids).float() * 4 / temperature
            ids = draw(logits)
            scores.append(logits.log_softmax(1).gather(1, ids[:, None]))
        return torch.cat(scores)

    with torch.no_grad():
        return traced_call(sample, model)


DRAWS = {
    "multinomial": lambda logits: torch.multinomial(logits.softmax(1), 1)[:, 0],
    "Categorical": lambda logits: torch.distributions.Categorical(logits=logits).sample(),
    "bernoulli": lambda logits: logits.sigmoid().bernoulli().sum(1).long().clamp(max=199),
    "normal": lambda logits: torch.normal(logits, logits.sigmoid()).argmax(1),
}
for name, draw in DRAWS.items():
    add(f"tokens by {name}", sampled, [draw, None], [draw, BF16], PRECISION)
    add(f"tokens by {name}, hotter", sampled, [draw, None], [draw, BF16, 1.01], BUG)

# ---- NumPy and files


def through_an_array(reorder):
    x = uniform(200, 300)
    return traced_call(lambda: torch.from_numpy((reorder(x) / 9).sum(1).numpy() * 2).exp2().log())


add("a round trip through NumPy", through_an_array, [torch.clone], [lambda x: x.flip(1)], ORDER)


def changed_by_numpy(reorder):
    def foreign():
        y = reorder(uniform(100, 300)).sum(1)
        y.numpy()[:] *= 2
        return y + 1

    return traced_call(foreign)


add("NumPy writes to a tensor", changed_by_numpy, [torch.clone], [lambda x: x.flip(1)], ORDER, settled=False)


def inferring(activation, dtype):
    model = net(act=Apply(activation))
    with torch.no_grad(), precaudit.trace(model, quiet=True) as run, autocast(dtype):
        model(data()[0])
    return run


def numpy_tanh(h):
    return torch.from_numpy(np.tanh(h.float().numpy()))


def numpy_step(h):
    return torch.from_numpy(1.0 * (h.float().numpy() > 0.5)).float()


add("a layer in NumPy", inferring, [torch.tanh, None], [numpy_tanh, BF16], PRECISION, settled=False)
add("a step in NumPy", inferring, [lambda h: (h > 0.5).float(), None], [numpy_step, BF16], PRECISION)
add("another layer in NumPy", inferring, [torch.sigmoid, None], [numpy_tanh, BF16], BUG)


def respelled_in_numpy(triple):
    return inferring(lambda h: torch.from_numpy(triple(h.numpy())), None)


add(
    "two spellings in NumPy",
    respelled_in_numpy,
    [lambda h: h * np.float32(0.3)],
    [lambda h: h / np.float32(10) * 3],
    ORDER,
    settled=False,
)


def through_a_file(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def through_numpy(model):
    model.load_state_dict({name: torch.tensor(x.numpy().copy()) for name, x in model.state_dict().items()})


def through_safetensors(model):
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_file(model.state_dict(), path := f"{folder}/model.safetensors")
        model.load_state_dict(safetensors.torch.load_file(path))


for reload in (through_a_file, through_numpy, through_safetensors):
    narrow = {"dtype": BF16, "after": reload}
    add_training(f"weights {reload.__name__}", {}, narrow, PRECISION, settled=False)
    add_training(
        f"weights {reload.__name__}, in both",
        {"after": reload},
        narrow,
        PRECISION,
        settled=reload is through_numpy,
    )


def loading(seed):
    state = net(seed=seed).state_dict()
    return lambda model: model.load_state_dict(state)


add_training("other weights are loaded", {"after": loading(1)}, {"after": loading(2), "dtype": BF16}, INPUTS)

# ---- weights that were rounded before the trace


def cast_before(dtype, activation=torch.tanh):
    x, y = data()
    return traced_fit(net(norm=True, act=Apply(activation)).to(dtype), (x.to(dtype), y), steps=2)


def with_a_column(column):
    return lambda h: h + 0.01 * h[:, column, None]


add("weights in bf16", cast_before, [FP32], [BF16], PRECISION)
add("weights in fp16, as run a", cast_before, [FP16], [FP32], PRECISION)
add("weights in bf16 and in fp16", cast_before, [BF16], [FP16], PRECISION, settled=False)
add("weights in bf16, and another function", cast_before, [FP32], [BF16, F.hardtanh], BUG)
add(
    "weights in bf16, and another slice", cast_before, [FP32, with_a_column(0)], [BF16, with_a_column(1)], BUG
)

# ---- computations that magnify fp64's own rounding


class SignDescent(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad.sign(), alpha=1e-3)


def by_signs(reorder):
    """The bias before BatchNorm has a true gradient of zero."""
    model = net(norm=True)
    batch = [reorder(t) for t in data()]
    return traced_fit(model, batch, steps=3, optimizer=SignDescent(model.parameters(), {}))


add("the sign of noise", by_signs, [torch.clone], [flipped], ORDER, settled=False)


def at_a_huge_rate(reorder):
    batch = [reorder(t) for t in data()]
    return traced_fit(net(norm=True), batch, steps=70, loss_fn=lambda m, b: 300 * loss_of(m, b))


add("chaotic training", at_a_huge_rate, [torch.clone], [flipped], ORDER, settled=False)


def iterated(step, dtype, count):
    x = uniform(100).to(dtype)
    return traced_call(lambda: functools.reduce(lambda z, _: step(z), range(count), x))


def logistic(z):
    return 3.9 * z * (1 - z)


for dtype, count in ((FP32, 90), (torch.float64, 40), (torch.float64, 90)):
    ours = [logistic, dtype, count]
    same = [lambda z: 1.95 * (z - z * z) * 2, dtype, count]
    add(f"{count} chaotic steps in {dtype}", iterated, ours, same, ORDER, settled=False)
other = [lambda z: 3.9001 * z * (1 - z), torch.float64, 40]
add("chaos with another constant", iterated, [logistic, torch.float64, 40], other, BUG)

FAR = uniform(1000).double() + 1e5
by_formula = [lambda x: x.square().mean() - x.mean() ** 2, FAR]
add("cancellation in fp64", called, [partial(torch.var, correction=0), FAR], by_formula, ORDER, settled=False)
add("a variance for a deviation", called, [torch.var, FAR], [torch.std, FAR], BUG)


class Halves(nn.Module):
    """A linear layer whose rows are held as two shards."""

    def __init__(self, whole):
        super().__init__()
        self.top, self.bottom = (nn.Parameter(rows.detach().clone()) for rows in whole.weight.chunk(2))

    def forward(self, x):
        return torch.cat([F.linear(x, self.top), F.linear(x, self.bottom)], -1)


class Normalised(torch.optim.Optimizer):
    """Like Muon, it divides each gradient by that tensor's own norm."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad / p.grad.norm(), alpha=0.05)


def normalising(sharded):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 32, bias=False), nn.Tanh(), nn.Linear(32, 7, bias=False))
    if sharded:
        model[0] = Halves(model[0])
    return traced_fit(model, data(), optimizer=Normalised(model.parameters(), {}))


add("each shard is normalised alone", normalising, [False], [True], BUG)

# ---- inference, with nothing watched


def inferred(*batches, dtype=None):
    """A batch may be a function, which is then called inside the trace."""
    model = net()
    with precaudit.trace(model, quiet=True) as run, torch.no_grad(), autocast(dtype):
        for batch in batches:
            model(batch() if callable(batch) else batch)
    return run


def drawing(seed, dtype=FP32):
    return lambda: torch.randn(8, 24, generator=torch.Generator().manual_seed(seed), dtype=dtype)


ROWS, OTHER_ROWS = data()[0], data(seed=4)[0]
add("inference on scaled inputs", inferred, [ROWS], [ROWS / 255], INPUTS)
add("inference on one other row", inferred, [ROWS], [torch.cat([ROWS[:-1], OTHER_ROWS[:1]])], INPUTS)
add("inference on another second batch", inferred, [ROWS, ROWS * 2], [ROWS, OTHER_ROWS], INPUTS)
add("inference on fewer other rows", inferred, [ROWS], [OTHER_ROWS[:5].clone()], INPUTS)
add("inference on other noise", inferred, [drawing(0)], [drawing(1)], ("different_randomness",))
add("inference on some of the rows", inferred, [ROWS], [ROWS[:5]], ORDER, settled=False)
add(
    "inference on rounded rows in parts",
    inferred,
    [ROWS],
    ROWS.half().float().chunk(2),
    PRECISION,
    settled=False,
)
add(
    "inference on rows that Python has centred",
    lambda dtype: inferred(lambda: ROWS - ROWS.to(dtype).mean().item() * 2),
    [FP32],
    [BF16],
    PRECISION,
)

# ---- one more cast, where both runs use bf16


def embedded(time_dtype, result_dtype, parts=1):
    times = uniform(24) * 1000

    def embed(x):
        hidden = x.to(BF16).tanh().float() * times.to(time_dtype).float().cos()
        return hidden.to(result_dtype).float()

    return traced_call(lambda: torch.cat([embed(x) for x in ROWS.chunk(parts)]))


add("a timestep in bf16", embedded, [FP32, FP32], [BF16, FP32], PRECISION)
add("a timestep in bf16, as run a and in parts", embedded, [BF16, FP32, 2], [FP32, FP32], PRECISION)
add("a result in bf16", embedded, [FP32, FP32], [FP32, BF16], PRECISION)
add("the same casts, in parts", embedded, [BF16, BF16], [BF16, BF16, 4], ORDER)


# ---- a row alone, and in a batch


def first_row(rows, norm=False, pick=lambda out: out[0]):
    model = net(norm=norm).to(BF16)
    return traced_call(lambda: pick(model(ROWS[:rows].to(BF16))), model)


add("a row alone and in a batch", first_row, [1], [4], ORDER)
add("a row in a batch and alone", first_row, [4], [1], ORDER)
add("a row in two batches, with batch statistics", first_row, [2, True], [4, True], INPUTS)
add("the mean of a row and of a batch", first_row, [1, False, torch.mean], [4, False, torch.mean], INPUTS)

# ---- several models, which no argument of the trace names


def against_a_reference(first, *, shared=False, seed=0, kind=nn.Sequential, weight=0.1, dtype=None):
    """`first` is 1 if the frozen reference is called before the policy."""
    policy, reference = net(), kind(*copy.deepcopy(net(seed=seed)))
    policy = nn.Sequential(*policy)
    if shared:
        reference.load_state_dict(policy.state_dict(), assign=True)
    optimizer, calls = torch.optim.AdamW(policy.parameters()), [policy, torch.no_grad()(reference)]
    with precaudit.trace(quiet=True) as run:
        for _ in range(2):
            optimizer.zero_grad()
            with autocast(dtype):
                outputs = {index: calls[index](ROWS) for index in (first, 1 - first)}
            F.softplus(weight * (outputs[0].float() - outputs[1].float())).mean().backward()
            optimizer.step()
    return run


class Teacher(nn.Sequential):
    pass


def add_reference(name, both, only_b, truth):
    """Run b calls the reference first."""
    run = partial(against_a_reference, **both)
    add(name, lambda first, options: run(first, **options), [0, {}], [1, only_b], truth)


add_reference("a copy is called first", {}, {}, ("identical",))
add_reference("a model with other weights is called first", {"seed": 1}, {}, ("identical",))
add_reference("a model of another class is called first", {"kind": Teacher, "seed": 1}, {}, ("identical",))
add_reference("a copy is called first, in bf16", {}, {"dtype": BF16}, PRECISION)
add_reference("a copy is called first, with another loss", {}, {"weight": 0.11}, BUG)
add_reference("another reference is called first", {}, {"seed": 1}, INPUTS)
add_reference("a reference in the policy's storage is called first", {}, {"shared": True}, INPUTS)
add_reference("both references are in the policy's storage", {"shared": True}, {}, ("identical",))
add(
    "a reference in the policy's storage", lambda s: against_a_reference(0, shared=s), [True], [False], INPUTS
)


def twins(order):
    """Two critics start alike and are both trained, on other targets."""
    critics = net(), net()
    with precaudit.trace(quiet=True) as run:
        sum((critics[index](ROWS) - index).square().mean() for index in order).backward()
    return run


add("two trained twins in another order", twins, [(0, 1)], [(1, 0)], ("identical",))

# ---- the loss that backward is given


def with_a_loss(loss, scale=1):
    model = net()
    with precaudit.trace(model, quiet=True) as run:
        (loss(model(ROWS)) * scale).backward()
        for parameter in model.parameters():
            parameter.grad.div_(scale)
    return run


def penalised(weight):
    return lambda out: out.square().mean() + weight * out.detach().abs().mean()


def with_the_same_gradient(out):
    return (out * (2 * out.detach())).mean()


add("a detached term with another weight", with_a_loss, [penalised(0.5)], [penalised(2.0)], BUG)
add("a loss that is scaled by hand", with_a_loss, [penalised(0.5)], [penalised(0.5), 1024], ("identical",))
add("a stand-in for the loss", with_a_loss, [penalised(0.0)], [with_the_same_gradient], ORDER)

# ---- one seed, in two formats


def denoised(dtype, seed=1, factor=1.0):
    """Whether the 16-bit draw is the fp32 one rounded depends on the release of torch."""
    model = net()
    noise = partial(torch.randn, 64, 24, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return traced_call(lambda: model(noise().float() * factor + ROWS), model)


if torch.equal(drawing(1)().to(BF16), drawing(1, BF16)()):
    add("noise in bf16", denoised, [FP32], [BF16], PRECISION)
    add("noise in bf16, as run a", denoised, [BF16], [FP32], PRECISION)
    add("noise in bf16 and in fp16", denoised, [BF16], [FP16], PRECISION, settled=False)
    add("noise in bf16, and more of it", denoised, [FP32], [BF16, 1, 1.001], (*BUG, *INPUTS))
add("noise in bf16 from another seed", denoised, [FP32], [BF16, 2], ("different_randomness",))
