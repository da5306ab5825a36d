"""Public functions of Liger and flash-linear-attention, each with plain PyTorch that does the same."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

ROWS, WIDTH, TOKENS, HEAD = 4, 48, 20, 16
EPS = 1e-5


@dataclass
class Case:
    name: str
    fused: Callable
    plain: Callable
    shapes: list[tuple[int, ...]]
    """Of its floating-point arguments, which all get gradients."""

    def run(self, function, dtype):
        """The output and the gradients, by name."""
        generator = torch.Generator().manual_seed(0)
        leaves = [torch.randn(shape, generator=generator).requires_grad_() for shape in self.shapes]
        # Copies, since some kernels overwrite their arguments.
        out = function(*(leaf.to(dtype, copy=True) for leaf in leaves)).float()
        weights = torch.randn(out.shape, generator=generator)
        gradients = torch.autograd.grad((out * weights).sum(), leaves)
        return {"out": out.detach(), **{f"gradient {i}": gradient for i, gradient in enumerate(gradients)}}


MATRIX, VECTOR, SEQUENCE = (ROWS, WIDTH), (WIDTH,), (1, TOKENS, 1, HEAD)
LABELS = torch.tensor([3, 47, -100, 20])
ANGLES = torch.arange(TOKENS)[:, None] / 3.0 ** torch.arange(HEAD // 2)
COS, SIN = ANGLES.cos(), ANGLES.sin()
TARGET = torch.linspace(-2, 2, ROWS * WIDTH).view(MATRIX).softmax(1)


def rms(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, VECTOR, weight, bias, EPS)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def jensen_shannon(x):
    p, q = TARGET, x.softmax(1)
    middle = ((p + q) / 2).log()
    return (p * (TARGET.log() - middle) + q * (x.log_softmax(1) - middle)).sum() / 2 / ROWS


def liger():
    from liger_kernel.transformers import functional as fused

    def rope(q, k):
        cos, sin = (torch.cat([x, x], -1)[None].to(q.dtype) for x in (COS, SIN))
        return torch.cat(fused.liger_rope(q, k, cos, sin), 1)

    def poly(x, weight, bias):
        return sum(weight[i] * rms(x ** (3 - i)) for i in range(3)) + bias

    def neighbourhood(q, k, v):
        near = (torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)).abs() <= 3
        return F.scaled_dot_product_attention(q, k, v, near)

    def sparsemax(x):
        ordered = x.sort(1, descending=True).values
        thresholds = (ordered.cumsum(1) - 1) / torch.arange(1, WIDTH + 1)
        return (x - thresholds.amax(1, keepdim=True)).relu()

    def multi_token(scores, weight):
        future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
        mixed = F.conv2d(F.pad(scores.masked_fill(future, -1e9).softmax(-1), (1, 1, 2, 0)), weight)
        return mixed.masked_fill(future, 0)

    heads = (1, 1, TOKENS, HEAD)
    table = {
        "rms_norm": (lambda x, w: fused.liger_rms_norm(x, w, EPS), rms, [MATRIX, VECTOR]),
        "add_rms_norm": (
            lambda x, r, w: torch.cat(fused.liger_fused_add_rms_norm(x, r, w, EPS)),
            lambda x, r, w: torch.cat([rms(x + r, w), x + r]),
            [MATRIX, MATRIX, VECTOR],
        ),
        "layer_norm": (lambda *x: fused.liger_layer_norm(*x, EPS), layer_norm, [MATRIX, VECTOR, VECTOR]),
        "group_norm": (
            lambda *x: fused.liger_group_norm(*x, 4, 2, EPS),
            lambda x, w, b: F.group_norm(x, 2, w, b, EPS),
            [(2, 4, 16), (4,), (4,)],
        ),
        "poly_norm": (lambda *x: fused.liger_poly_norm(*x, EPS), poly, [MATRIX, (3,), ()]),
        "dyt": (fused.liger_dyt, lambda x, a, g, b: (a * x).tanh() * g + b, [MATRIX, (1,), VECTOR, VECTOR]),
        "swiglu": (fused.liger_swiglu, lambda a, b: F.silu(a) * b, [MATRIX, MATRIX]),
        "geglu": (fused.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, [MATRIX, MATRIX]),
        "relu_squared": (fused.liger_relu_squared, lambda x: x.relu().square(), [MATRIX]),
        "softmax": (fused.liger_softmax, lambda x: x.softmax(1), [MATRIX]),
        "sparsemax": (fused.liger_sparsemax, sparsemax, [MATRIX]),
        "rope": (rope, lambda q, k: rotated(torch.cat([q, k], 1), COS, SIN), [heads, heads]),
        "cross_entropy": (
            lambda x: fused.liger_cross_entropy(x, LABELS),
            lambda x: F.cross_entropy(x, LABELS),
            [MATRIX],
        ),
        "linear_cross_entropy": (
            lambda x, w: fused.liger_fused_linear_cross_entropy(x, w, LABELS),
            lambda x, w: F.cross_entropy(x @ w.T, LABELS),
            [(ROWS, 8), (WIDTH, 8)],
        ),
        "kl_div": (
            lambda x: fused.liger_kl_div(x, TARGET.to(x.dtype), reduction="batchmean"),
            lambda x: F.kl_div(x, TARGET, reduction="batchmean"),
            [MATRIX],
        ),
        "jsd": (
            lambda x: fused.liger_jsd(x.log_softmax(1), TARGET.log().to(x.dtype)),
            jensen_shannon,
            [MATRIX],
        ),
        "tvd": (
            lambda x: fused.liger_tvd(x, TARGET.to(x.dtype), reduction="sum"),
            lambda x: (x - TARGET).abs().sum() / 2,
            [MATRIX],
        ),
        "neighborhood_attention": (fused.liger_fused_neighborhood_attention, neighbourhood, [heads] * 3),
        "multi_token_attention": (
            lambda s, w: fused.liger_multi_token_attention(s, w, padding=1),
            multi_token,
            [(1, 1, TOKENS, TOKENS), (1, 1, 3, 3)],
        ),
    }
    return [Case(f"liger.{name}", *row) for name, row in table.items()]


def linear_attention(q, k, v, decay=None, beta=None):
    """Token by token. The state fades by `exp(decay)`, or follows the delta rule at the rate `beta`."""
    state, outputs = q.new_zeros(HEAD, HEAD), []
    for t in range(TOKENS):
        key, value = k[0, t, 0], v[0, t, 0]
        if decay is not None:
            state = state * decay[0, t, 0].exp().reshape(-1, 1)
        if beta is not None:
            value = (value - key @ state) * beta[0, t, 0]
        state = state + key[:, None] * value
        outputs.append(q[0, t, 0] @ state * HEAD**-0.5)
    return torch.stack(outputs).view(SEQUENCE)


def fla():
    from fla.modules import activations, fused_cross_entropy, rotary, token_shift
    from fla.modules.norm import l2norm, layernorm
    from fla.ops import attn, delta_rule, gla, hgrn, simple_gla

    def gated(function):
        return lambda q, k, v, g: function(q, k, v, F.logsigmoid(g))

    def delta(function):
        return lambda q, k, v, b: function(q, F.normalize(k, dim=-1), v, beta=b.sigmoid())

    def first(function):
        return lambda *args, **kwargs: function(*args, **kwargs)[0]

    def recurrence(x, g):
        states = [x[:, 0]]
        for t in range(1, TOKENS):
            states.append(states[-1] * F.logsigmoid(g[:, t]).exp() + x[:, t])
        return torch.stack(states, 1)

    def causal(*qkv):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(
            1, 2
        )

    series, gates = (1, TOKENS, HEAD), (1, TOKENS, 1)
    table = {
        "swiglu": (activations.swiglu, lambda a, b: F.silu(a) * b, [MATRIX, MATRIX]),
        "sigmoid": (activations.sigmoid, torch.sigmoid, [MATRIX]),
        "logsigmoid": (activations.logsigmoid, F.logsigmoid, [MATRIX]),
        "swish": (activations.swish, F.silu, [MATRIX]),
        "layer_norm": (lambda *x: layernorm.layer_norm(*x, eps=EPS), layer_norm, [MATRIX, VECTOR, VECTOR]),
        "l2norm": (
            lambda x: l2norm.l2norm(x, EPS),
            lambda x: x / (x.square().sum(1, True) + EPS).sqrt(),
            [MATRIX],
        ),
        "rotary": (
            lambda x: rotary.rotary_embedding(x, COS.to(x.dtype), SIN.to(x.dtype)),
            lambda x: rotated(x, COS[:, None], SIN[:, None]),
            [SEQUENCE],
        ),
        "token_shift": (token_shift.token_shift, lambda x: F.pad(x, (0, 0, 1, -1)) - x, [series]),
        "cross_entropy": (
            lambda x: fused_cross_entropy.cross_entropy_loss(x, LABELS)[0],
            lambda x: F.cross_entropy(x, LABELS, reduction="none"),
            [MATRIX],
        ),
        "recurrent_hgrn": (
            lambda x, g: hgrn.fused_recurrent_hgrn(x, F.logsigmoid(g))[0],
            recurrence,
            [series] * 2,
        ),
        "recurrent_gla": (gated(first(gla.fused_recurrent_gla)), gated(linear_attention), [SEQUENCE] * 4),
        "chunk_simple_gla": (
            gated(first(simple_gla.chunk_simple_gla)),
            gated(linear_attention),
            [SEQUENCE] * 3 + [gates],
        ),
        "recurrent_delta_rule": (
            delta(first(delta_rule.fused_recurrent_delta_rule)),
            delta(linear_attention),
            [SEQUENCE] * 3 + [gates],
        ),
        "attention": (attn.parallel_attn, causal, [SEQUENCE] * 3),
    }
    return [Case(f"fla.{name}", *row) for name, row in table.items()]
