"""Reproducers of compiled graphs."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from reproducer_kit import run_alone, status

import precaudit
from precaudit import UsageError
from precaudit.capture.keep.graphs import keep_graph
from precaudit.capture.session import active
from precaudit.diagnose.reproducers import Reproducers


@torch._dynamo.register_backend
def doubles_what_is_added_in_place(module, examples):
    for node in module.graph.find_nodes(op="call_method", target="add_"):
        node.kwargs = {"alpha": 2}
    module.recompile()
    return module


@torch._dynamo.register_backend
def halves_gradients(module, examples):
    return lambda *args: [(out + out.detach()) / 2 for out in module(*args)]


def captured(fn, *args, **options):
    """The graph that Dynamo makes of a function, and its inputs from before the call."""
    found = []

    def backend(module, examples):
        def run(*inputs):
            found.append((module, inputs))
            return module(*(x.clone() if isinstance(x, torch.Tensor) else x for x in inputs))

        return run

    torch._dynamo.reset()
    torch.compile(fn, backend=backend, fullgraph=True, **options)(*args)
    return found[0]


def write(tmp_path, graph, backend, cotangents=None, **options):
    """Through a saved trace, as the origin at the one op in it."""
    with precaudit.trace(quiet=True, keep_mb=64) as run:
        torch.ones(1)
        builder = active().builder
        key = builder.next_node - 1
        keep_graph(builder.keeper, builder.node(key).site, key, *graph, cotangents, backend, **options)
    run.save(tmp_path / "run.precaudit")
    record = precaudit.load(tmp_path / "run.precaudit").record
    return Reproducers(record).of_origin(record.ops[0].site, "b").write(tmp_path / "repro.py")


def test_a_planted_lowering(tmp_path):
    x, weight = torch.randn(16, 8).T, torch.randn(4, 16, requires_grad=True)
    graph = captured(lambda x, weight: torch.tanh(F.linear(x, weight) / 4)[..., 1:] + 1, x, weight)
    script = write(tmp_path, graph, "inductor", [torch.randn(8, 3)])
    # In this order, a cache would hand the wrong kernel to the second run.
    broken, fixed = run_alone(script, "planted_lowering"), run_alone(script)
    assert (broken.returncode, fixed.returncode) == (1, 0), broken.stderr + fixed.stderr
    assert "output 0" in broken.stdout and "gradient of weight" in broken.stdout and "WRONG" in broken.stdout


def everything(x, y, image):
    with torch.autocast("cpu", torch.bfloat16):
        product = x @ y.T
        with torch.autocast("cpu", enabled=False):
            wide = product.float().softmax(-1)
    with torch.no_grad():
        scale = x.abs().amax().clamp(max=float("inf"))
    padded = torch.zeros(6, 8, dtype=torch.float32, device=x.device)
    padded[1:5, ::2] = wide
    padded += (-2.0) ** torch.arange(8.0)
    padded[0] /= -y.sum()
    image = image.contiguous(memory_format=torch.channels_last).to(torch.float16)
    norm = torch.linalg.norm(torch.ops.aten.erf.default(F.gelu(y, approximate="tanh")))
    return padded[None, ..., 1:] * scale - norm, F.max_pool2d(image, 2), torch.einsum("ij->j", y).argmax()


def test_what_dynamo_puts_into_graphs(tmp_path, capsys):
    x, y, image = torch.randn(4, 8), torch.randn(4, 8, requires_grad=True), torch.randn(2, 3, 4, 4)
    script = write(
        tmp_path, captured(everything, x, y, image), "aot_eager", [torch.randn(1, 6, 7), None, None]
    )
    assert status(script) == 0
    functions = runpy.run_path(str(script))
    torch.testing.assert_close(functions["function"](*functions["inputs"](False)[0]), everything(x, y, image))
    # Had the fp64 run kept the cast to fp16, this error would be zero.
    assert "e-04 eager" in next(line for line in capsys.readouterr().out.splitlines() if "output 1" in line)


def test_dynamic_shapes(tmp_path):
    graph = captured(lambda x, n: x.reshape(x.shape[0] * 2, -1)[:n] * n, torch.randn(5, 6), 3, dynamic=True)
    assert status(write(tmp_path, graph, "aot_eager", dynamic=True)) == 0


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_fault_that_shows_only_in_an_input(requires_grad, tmp_path, capsys):
    def fn(x, y):
        x.add_(y)
        return y * 2

    graph = captured(fn, torch.randn(9, requires_grad=requires_grad).clone(), torch.randn(9))
    assert status(write(tmp_path, graph, "aot_eager")) == 0
    assert status(write(tmp_path, graph, "doubles_what_is_added_in_place")) == 1
    assert [line[:7] for line in capsys.readouterr().out.splitlines() if "WRONG" in line] == ["input x"]


def test_tuples_among_inputs_and_outputs(tmp_path):
    module = torch.fx.symbolic_trace(lambda pair: [(pair[0] * pair[1]).chunk(2)])
    graph = module, [(torch.randn(8, requires_grad=True), torch.randn(8))]
    assert status(write(tmp_path, graph, "aot_eager", [None, torch.randn(4)])) == 0


def test_a_fault_in_backward(tmp_path):
    graph = captured(lambda x: x.sin(), torch.randn(9, requires_grad=True))
    assert status(write(tmp_path, graph, "halves_gradients")) == 0
    assert status(write(tmp_path, graph, "halves_gradients", [torch.randn(9)])) == 1


def test_the_autocast_around_the_call(tmp_path, capsys):
    graph = captured(lambda x: x @ x, torch.randn(9, 9))
    with torch.autocast("cpu"):
        script = write(tmp_path, graph, "aot_eager")
    assert status(script) == 0 and "e-03 eager" in capsys.readouterr().out


@pytest.mark.parametrize(("fn", "backend"), [(lambda x: F.dropout(x), "eager"), (lambda x: x + 1, "missing")])
def test_a_script_that_cannot_judge_says_so(fn, backend, tmp_path):
    assert status(write(tmp_path, captured(fn, torch.randn(9)), backend)) == 2


def test_a_graph_that_cannot_be_expressed(tmp_path):
    graph = captured(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), torch.randn(9))
    with pytest.raises(UsageError, match="no reproducer, because it has an argument of type GraphModule"):
        write(tmp_path, graph, "inductor")


def test_a_graph_over_the_budget(tmp_path):
    graph = captured(lambda x: x[:3] + 1, torch.empty(17 << 20))
    with pytest.raises(UsageError, match=r"Trace run b again with keep_mb=68"):
        write(tmp_path, graph, "inductor")
