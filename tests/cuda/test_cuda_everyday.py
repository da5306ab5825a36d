"""Set-ups that most GPU users have: dropout in attention, experts, compiled BatchNorm, CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from cuda_kit import gap, reasons, standin_only
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import precaudit

pytestmark = pytest.mark.cuda
aten = torch.ops.aten


def watched(function, model=None):
    with precaudit.trace(model, quiet=True) as run:
        precaudit.watch("out", function())
    assert not reasons(run)
    return run


def attend(kernel, seed, *, keys=40, scale=None):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 2, keys, 16, device="cuda").bfloat16().requires_grad_()
    torch.manual_seed(seed)
    if kernel == "flash":
        out = aten._scaled_dot_product_flash_attention(*inputs, 0.25, True, scale=scale)[0]
    else:
        bias = torch.zeros(2, 2, keys, keys, device="cuda", dtype=torch.bfloat16)
        out = aten._scaled_dot_product_efficient_attention(*inputs, bias, True, 0.25, scale=scale)[0]
    return out, *torch.autograd.grad(out, inputs, out.detach()), torch.rand(1, device="cuda")


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_dropout_inside_attention_is_audited_and_draws_what_it_would_have(kernel):
    with precaudit.trace(quiet=True) as run:
        results = attend(kernel, 1)
        errors = [gap(real, run.shadow(real)) for real in results[:2]]
    assert not reasons(run) and not run.findings and 0 < max(errors) < 0.02
    plain = attend(kernel, 1)
    assert torch.equal(results[0], plain[0]) and torch.equal(results[2], plain[2])


@pytest.mark.parametrize(
    ("options", "verdicts"),
    [
        ({"seed": 1}, ("identical", "reduction_order")),
        ({"seed": 2}, ("different_randomness",)),
        ({"seed": 1, "scale": 0.2501}, ("different_math",)),
    ],
)
def test_the_masks_of_attention_are_compared(options, verdicts):
    a, b = watched(lambda: attend("flash", 1)[:2]), watched(lambda: attend("flash", **options)[:2])
    assert precaudit.compare(a, b).verdict in verdicts


def test_a_shadow_routes_tokens_to_its_own_experts():
    torch.manual_seed(0)
    tokens, router, experts = (torch.randn(shape).cuda() for shape in ((1024, 32), (32, 4), (4, 16, 32)))
    routes = []

    def mixed(dtype, factor=1.0):
        x = tokens.to(dtype)
        chosen, order = (x @ router.to(dtype)).argmax(1).sort(stable=True)
        routes.append(chosen)
        ends = (chosen[:, None] <= torch.arange(4, device="cuda")).sum(0, dtype=torch.int32)
        return F.grouped_mm(x[order], experts.to(dtype, copy=True).mT, offs=ends)[order.argsort()] * factor

    wide = watched(lambda: mixed(torch.float32))
    assert precaudit.compare(wide, watched(lambda: mixed(torch.bfloat16))).verdict == "reduced_precision"
    assert not torch.equal(*routes)
    assert precaudit.compare(wide, watched(lambda: mixed(torch.bfloat16, 1.0001))).verdict == "different_math"


class Ramp(nn.Module):
    """The CPU's own `hardsigmoid` has an fp32 sixth in its backward too."""

    def forward(self, x):
        return (x / 6 + 0.5).clamp(0, 1)


@pytest.mark.parametrize("kind", ["hardsigmoid", "hardswish", "weight_norm", "batch_norm"])
def test_references_are_exact_where_cudas_fp64_kernels_are_not(kind):
    def step(device, dtype=torch.float32):
        torch.manual_seed(0)
        layer = {
            "hardsigmoid": nn.Hardsigmoid if device == "cuda" else Ramp,
            "hardswish": lambda: nn.Hardswish(inplace=True),
            "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
            "batch_norm": lambda: nn.BatchNorm1d(8).eval(),
        }[kind]().to(device, dtype)
        x = (torch.randn(16, 8) * 3).to(device, dtype).requires_grad_()
        with precaudit.trace(quiet=True) as run:
            out = layer(x * 1)
            results = out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
            return results, [run.shadow(result) for result in results]

    assert max(map(gap, step("cuda")[1], step("cpu", torch.float64)[0])) < 1e-14


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_batch_norm_stays_audited_after_its_first_step():
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).cuda()
    compiled, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.SGD(model.parameters(), 0.1)
    with precaudit.trace(model, quiet=True) as run:
        for _ in range(3):
            compiled(torch.randn(16, 8, device="cuda")).square().mean().backward()
            optimizer.step()
    assert not reasons(run)


@standin_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_graph_that_is_launched_as_a_cuda_graph():
    graph = torch.cuda.CUDAGraph()

    def replaying(module, examples):
        def launch(inputs):
            graph.replay()
            return module(*inputs)

        launch._boxed_call = True
        return launch

    def step(call):
        model.zero_grad()
        out = call(x.tanh())
        out.square().sum().backward()
        return out

    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda(), torch.randn(4, 8, device="cuda")
    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=replaying))
    diff = precaudit.compare(watched(lambda: step(model), model), watched(lambda: step(compiled), model))
    assert diff.verdict in ("identical", "reduction_order")


@torch.library.custom_op("everyday::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    out = x * 2
    if x.dtype is not torch.float64:
        out[777, 123] = 0
    return out


def test_a_custom_op_that_is_wrong_in_one_element_of_a_million():
    x = torch.randn(1024, 1024, device="cuda")
    diff = precaudit.compare(watched(lambda: x.tanh() * 2), watched(lambda: doubled(x.tanh())))
    assert (diff.cause, diff.origin.op) == ("wrong_kernel", "everyday.doubled")
