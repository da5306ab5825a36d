"""Pairs of transformers' Llama and a port of it. Even seeds are correct ports, and odd ones have one bug."""

import random
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
import transformers

import precaudit
from benchmarks.verdicts import llama_port
from benchmarks.verdicts.llama_port import Port, Style, logits_of

VOCABULARY = 48


def llama(seed=0, spread=0.2, trained_norms=True, key_heads=2):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=key_heads,
        max_position_embeddings=32,
        initializer_range=spread,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if trained_norms and "norm" in name:  # a new model's gains are all 1, and cannot be told apart
            parameter.data.uniform_(0.5, 1.5)
    return model


def _flag(bug):
    return lambda module: setattr(module, "bug", bug)


def _other_epsilon(norm):
    norm.eps *= 10


def _transpose(matrix):
    matrix.w.data = matrix.w.data.T.contiguous()


def _fuse_in_another_order(attention):
    axis = int(attention.style.transposed)
    q, k, v = attention.qkv.w.data.split(attention.sizes, axis)
    attention.qkv.w.data = torch.cat([k, q, v], axis)


def _scale_output(module):
    forward = module.forward
    module.forward = lambda x: forward(x) * 1.001


_FLAGS = {
    llama_port.Norm: ("mean subtracted", "one added to the gain"),
    llama_port.Attention: (
        "keys not turned",
        "turned backwards",
        "other rotary layout",
        "key heads tiled",
        "heads not moved back",
        "scale without the root",
        "no causal mask",
        "mask sees one ahead",
    ),
    llama_port.FeedForward: ("gate and up swapped", "gelu for silu"),
    llama_port.Block: ("residual after the norm", "halved branch"),
    llama_port.Tokens: ("embedding scaled",),
}
BUGS = {
    **{bug: (kind, _flag(bug)) for kind, bugs in _FLAGS.items() for bug in bugs},
    "other epsilon": (llama_port.Norm, _other_epsilon),
    "square weight transposed": (llama_port.Matrix, _transpose),
    "k fused before q": (llama_port.Attention, _fuse_in_another_order),
    "output scaled by 1.001": (llama_port.Matrix, _scale_output),
}
"""The class of module that each bug fits, and what plants it there."""


def places(port, bug):
    """The modules that can hold the bug, in the order in which they run."""
    found = [name for name, module in port.named_modules() if isinstance(module, BUGS[bug][0])]
    if bug == "square weight transposed":
        found = [name for name in found if len(set(port.get_submodule(name).w.shape)) == 1]
    return sorted(found, key=lambda name: (not name.startswith("blocks"), name))


@dataclass(frozen=True)
class PortProgram:
    model: torch.nn.Module
    ids: torch.Tensor
    mode: str | None
    work: str
    """One of "forward", "backward" and "update"."""

    def plain(self):
        with precaudit.precision(self.mode) if self.mode else nullcontext():
            with torch.set_grad_enabled(self.work != "forward"):
                logits = logits_of(self.model(self.ids))
                loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), self.ids[:, 1:].flatten())
            if self.work != "forward":
                loss.backward()
        if self.work == "update":
            torch.optim.SGD(self.model.parameters(), lr=0.1).step()
        return [logits.detach().to(torch.promote_types(logits.dtype, torch.float32))]

    def traced(self):
        with precaudit.trace(self.model, quiet=True) as run:
            self.plain()
        return run

    def in_double(self):
        return replace(self, model=self.model.double(), mode=None, work="forward").plain()


@dataclass(frozen=True)
class PortCase:
    """Run a is the original, and run b the port."""

    seed: int
    style: Style
    original: dict
    """The arguments of `llama`."""
    mode: str | None = None
    work: str = "forward"
    bug: str | None = None
    planted: tuple[str, ...] = ()
    """The modules with the bug."""
    faulty_run = None
    effect = 1.0
    """No bug of these is too faint to show."""

    @property
    def module(self):
        return self.planted[0] if self.planted else None

    def program(self, run):
        model = llama(self.seed, **self.original)
        ids = torch.randint(VOCABULARY, (3, 7))
        if run == "b":
            model = Port(model, self.style)
            for name in self.planted:
                BUGS[self.bug][1](model.get_submodule(name))
        return PortProgram(model, ids, self.mode, self.work)

    def __str__(self):
        bug = f"{self.bug} in {', '.join(self.planted)}" if self.bug else "no bug"
        return f"port, {self.mode}, {self.work}, {self.original}, {self.style}, {bug}"


def port_for(seed):
    rng = random.Random(f"port {seed}")
    style = Style(
        *(rng.random() < 0.5 for _ in range(6)),
        frequencies=rng.choice(["copied", "copied", "recomputed", "table"]),
        returns=rng.choice(["tensor", "tuple", "dict"]),
    )
    original = {"spread": rng.choice([0.02, 0.2]), "trained_norms": rng.random() < 0.5}
    mode, work = rng.choice(["fp32", "fp32", "bf16"]), rng.choice(["forward", "backward", "update"])
    if seed % 2 == 0:
        return PortCase(seed, style, original, mode, work)
    bug = list(BUGS)[seed // 2 % len(BUGS)]
    if bug == "k fused before q":
        style = replace(style, fused_attention=True)
    case = PortCase(seed, style, original, mode, work)
    found = places(case.program("b").model, bug)
    # A mistake in a class is in every layer. One in loading the weights may be in a single place.
    everywhere = BUGS[bug][0] is not llama_port.Matrix and rng.random() < 0.5
    return replace(case, bug=bug, planted=tuple(found) if everywhere else (rng.choice(found),))
