"""Models against ports of them: other names, fused or transposed weights, and other kinds of output."""

import pytest
import torch
import torch.nn.functional as F
from compare_kit import BF16, ROUNDING, Apply
from torch import nn

import precaudit
from precaudit import compare

pytest.importorskip("transformers")

from benchmarks.verdicts.llama_port import Port, Style, logits_of
from benchmarks.verdicts.ports import BUGS, PortCase, llama, places

EQUIVALENT = ("identical", *ROUNDING)
FUSED = Style(fused_attention=True, fused_mlp=True, builtin_norm=True, returns="tuple")
TURNED = Style(transposed=True, interleaved=True, builtin_attention=True, frequencies="table", returns="dict")
IDS = torch.randint(48, (3, 7), generator=torch.Generator().manual_seed(0))
X = torch.randn(6, 20, generator=torch.Generator().manual_seed(0))


def compared(case):
    return compare(case.program("a").traced(), case.program("b").traced())


def traced(model, work):
    with precaudit.trace(model, quiet=True) as run:
        work(model)
    return run


def trained(model):
    return traced(model, lambda m: m(X).square().mean().backward())


@pytest.mark.parametrize("work", ["forward", "update"])
@pytest.mark.parametrize("style", [Style(), FUSED, TURNED, Style(frequencies="recomputed")])
def test_a_correct_port_is_rounding(style, work):
    diff = compared(PortCase(0, style, {"trained_norms": False}, work=work))
    assert diff.verdict in EQUIVALENT
    assert not [said for said in diff.skipped if "gradient" in said or "parameter" in said]


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_a_port_is_found_at_its_module(bug):
    module = places(Port(llama(), FUSED), bug)[-1]
    diff = compared(PortCase(0, FUSED, {}, bug=bug, planted=(module,)))
    assert (diff.verdict, diff.origin.module) == ("different_math", module)


def test_an_epsilon_that_torch_rounds_is_set_aside_and_mentioned():
    diff = compared(PortCase(0, FUSED, {"spread": 0.02}, bug="gelu for silu", planted=("blocks.1.ffn",)))
    assert (diff.origin.module, diff.origin.op) == ("blocks.1.ffn", "aten.gelu")
    assert "input_layernorm.<out>" in next(said for said in diff.evidence if "set aside" in said)
    correct = compared(PortCase(0, FUSED, {"spread": 0.02}))
    assert (correct.verdict, correct.basis) == ("reduction_order", "structure")
    assert "would not show" in correct.warnings[0]


def test_a_small_bug_that_a_later_module_magnifies_keeps_the_blame():
    def run(factor):
        layers = Apply(lambda x: x * factor), Apply(lambda x: (x * 1e4).sin()), nn.Linear(20, 3)
        layers[2].weight.data, layers[2].bias.data = X[:3].clone(), X[0, :3].clone()
        return trained(nn.Sequential(*layers))

    diff = compare(run(1.1), run(1.1 + 1e-6))
    assert (diff.verdict, diff.origin.module) == ("different_math", "0")


def test_harmless_differences_are_not_named_as_the_cause():
    diff = compared(PortCase(0, TURNED, {}, bug="keys not turned", planted=("blocks.0.attn",)))
    assert (diff.verdict, diff.cause) == ("different_math", None)
    assert "written differently" in diff.difference and "blocks.0.attn.out.<in>" in diff.difference


def test_a_wrongly_fused_weight_is_named():
    diff = compared(PortCase(0, FUSED, {}, bug="k fused before q", planted=("blocks.0.attn",)))
    assert "blocks.0.attn.qkv.w" in next(said for said in diff.evidence if "arranged otherwise" in said)


@pytest.mark.parametrize("bug", [None, "halved branch"])
def test_labels_and_a_mask_that_only_the_original_takes(bug):
    def by_hand(port):
        F.cross_entropy(logits_of(port(IDS))[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()).backward()

    port = Port(llama(), Style(fused_attention=True))
    port.blocks[1].bug = bug
    original = traced(llama(), lambda m: m(IDS, torch.ones_like(IDS), labels=IDS.clone()).loss.backward())
    diff = compare(original, traced(port, by_hand))
    assert diff.origin.module == "blocks.1" if bug else diff.verdict in ROUNDING


@pytest.mark.parametrize("name", ["blocks.1.ffn.w2.w", "blocks.1.attn.turns"])
def test_a_tensor_that_was_not_loaded_is_another_input(name):
    port = Port(llama(), Style())
    port.state_dict()[name].mul_(0.5)
    diff = compare(*(traced(model, lambda m: m(IDS)) for model in (llama(), port)))
    assert diff.verdict in ("different_inputs", "different_math")
    assert diff.origin.module == name.rpartition(".")[0]


def test_a_fused_weight_that_was_not_loaded_is_another_input():
    port = Port(llama(), FUSED)
    port.blocks[1].attn.qkv.w.data.normal_()
    diff = compare(*(traced(model, lambda m: m(IDS)) for model in (llama(), port)))
    assert (diff.verdict, diff.origin.module) == ("different_inputs", "blocks.1.attn.qkv")


@pytest.mark.parametrize("layer", [0, 1])
def test_an_op_that_the_port_lacks_is_shown_in_the_original(layer):
    port = Port(llama(), FUSED)
    port.blocks[layer].bug = "no residual"
    diff = compare(*(traced(model, lambda m: m(IDS)) for model in (llama(), port)))
    assert (diff.origin_run, diff.origin.module, diff.origin.op) == ("a", f"model.layers.{layer}", "aten.add")
    assert diff.difference.endswith(f"blocks.{layer}")


def test_a_port_that_was_cast_beforehand_is_no_bug():
    diff = compare(*(traced(m, lambda m: m(IDS)) for m in (llama(), Port(llama(), FUSED).to(BF16))))
    assert diff.verdict == "undetermined"


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k = nn.Linear(20, 20), nn.Linear(20, 20)
        self.q.bias.data.zero_(), self.k.bias.data.zero_()

    def forward(self, x):
        return self.q(x).tanh() * self.k(x).sigmoid()


class Together(nn.Module):
    def __init__(self, backward=lambda grad: grad):
        super().__init__()
        parts = Separate()
        self.w = nn.Parameter(torch.cat([parts.q.weight, parts.k.weight]).T.detach().contiguous())
        self.b = nn.Parameter(torch.zeros(40))
        self.w.register_hook(backward)

    def forward(self, x):
        q, k = (x @ self.w + self.b).chunk(2, 1)
        return q.tanh() / (1 + (-k).exp())


def test_the_gradients_of_fused_weights_are_compared(tmp_path):
    trained(Together()).save(tmp_path / "port.precaudit")
    diff = compare(trained(Separate()), precaudit.load(tmp_path / "port.precaudit"))
    assert diff.verdict == "reduction_order" and not diff.skipped
    names = {value.name for value in diff.values if value.kind == "gradient"}
    assert names == {"q.weight + k.weight", "q.bias + k.bias"}
    assert str(diff).startswith("Rounding")


@pytest.mark.parametrize("fault", [lambda g: g * 1.00001, lambda g: g.roll(20, 1), lambda g: -g])
def test_a_fault_in_only_the_gradient_of_a_fused_weight(fault):
    assert compare(trained(Separate()), trained(Together(fault))).verdict == "different_math"


def test_a_transposed_weight_in_the_same_code_is_another_input():
    wrong = Separate()
    wrong.k.weight.data = wrong.k.weight.data.T.contiguous()
    diff = compare(trained(Separate()), trained(wrong))
    assert (diff.verdict, diff.origin.module) == ("different_inputs", "k")


def test_experts_that_are_stacked_in_one_tensor():
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.experts = nn.ModuleList(nn.Linear(20, 8, bias=False) for _ in range(12))
            self.register_buffer("unrelated", torch.rand(3))

        def forward(self, x):
            return sum(expert(x).tanh() for expert in self.experts)

    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.all = nn.Parameter(torch.stack([e.weight.detach().T for e in Listed().experts]))
            self.unused = nn.Parameter(torch.rand(5))

        def forward(self, x):
            return (x @ self.all).tanh().sum(0)

    diff = compare(trained(Listed()), trained(Stacked()))
    assert diff.verdict in EQUIVALENT and not diff.skipped and len(diff.values) == 2


@pytest.mark.parametrize(("factor", "verdict"), [(1, "identical"), (1.001, "different_math")])
def test_watched_values_with_other_names(factor, verdict):
    def run(first, second, factor):
        with precaudit.trace(quiet=True) as found:
            precaudit.watch(first, X.sin())
            precaudit.watch(second, X.cos() * factor)
        return found

    assert compare(run("sin", "cos", 1), run("s", "c", factor)).verdict == verdict
