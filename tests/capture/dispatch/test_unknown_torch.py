"""A release of torch that has moved what precaudit hooks into gives neither a crash nor a silent pass."""

import pytest
import torch
from common import data, net, traced_call

import precaudit
from precaudit import _torch
from precaudit.capture.intercept import proofs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def eager_against_compiled():
    torch.compiler.reset()
    model, x = net(), data()[0]
    compiled = torch.compile(model, backend="aot_eager")
    run = traced_call(lambda: compiled(x) / 3 * 3, model)
    return run, precaudit.compare(traced_call(lambda: model(x), model), run)


def test_every_hook_works_in_this_release():
    run, diff = eager_against_compiled()
    assert _torch.has_compiled() and not proofs.failures()
    assert not run.unaudited and diff.verdict == "reduction_order"


@pytest.mark.parametrize(
    ("hook", "owner", "name"),
    [
        ("graph_prologue", "torch._dynamo.eval_frame:", "_renamed"),
        ("graph_prologue", "torch._dynamo.eval_frame:", "innermost_fn"),  # it is there, and is never called
        ("inductor_call", "torch._inductor.moved:Graph", "__call__"),
    ],
)
def test_a_hook_that_has_moved(hook, owner, name, monkeypatch):
    monkeypatch.setattr(_torch, hook, lambda: _torch.located(owner, name))
    run, diff = eager_against_compiled()
    assert any(name in gap.reason and torch.__version__ in gap.reason for gap in run.unaudited)
    assert diff.verdict == "undetermined" and "Upgrade" in diff.remedy


def test_a_graph_whose_kernel_is_kept_elsewhere(monkeypatch):
    monkeypatch.setattr(
        _torch.compiler, "CompiledGraph", lambda module, _: _torch.CompiledGraph(module, None)
    )
    run, diff = eager_against_compiled()
    assert "kernels were not found" in run.unaudited[0].reason and diff.verdict == "undetermined"


@pytest.mark.parametrize(
    ("key", "is_audited"), [("CompositeExplicitAutogradNonFunctional", True), ("BackendSelect", False)]
)
def test_an_op_of_fsdp_with_another_kind_of_kernel(key, is_audited):
    library = torch.library.Library("fsdp", "FRAGMENT")
    name = f"third_{key.lower()}"
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: x / 3, key)
    run = traced_call(lambda: getattr(torch.ops.fsdp, name)(torch.ones(4)))
    assert ("aten.div" in {op.site.op for op in run.ops}) == is_audited == (not run.unaudited)
