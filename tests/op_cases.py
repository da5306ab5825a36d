"""The table of ops behind `test_rules.py`. Each case is large enough to be sampled, and runs backward too."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
KEPT_IN_16_BITS = [("aten.native_layer_norm_backward", name) for name in ("grad_weight", "grad_bias")]
"""For a 16-bit input the CPU adds these up in that format, so they are rightly beyond their bounds."""


@dataclass(frozen=True)
class Case:
    op: str
    """Records whose op's name contains this must have a bound."""
    function: Callable
    shapes: tuple
    layout: str = "plain"
    even: bool = True
    """False where a few elements carry the norm, so that no sample is sure to estimate it."""

    def inputs(self, dtype, device, wide=False):
        """Normal numbers that `dtype` holds exactly; in fp64 if `wide`."""
        rng = torch.Generator().manual_seed(1)
        tensors = [torch.randn(shape, generator=rng).to(dtype).to(device) for shape in self.shapes]
        return [LAYOUTS[self.layout](t.double() if wide else t).detach().requires_grad_() for t in tensors]


LAYOUTS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT if t.dim() > 1 else t,
    "strided": lambda t: torch.stack([-t, t], -1)[..., 1],
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t,
}
CASES = {}


def case(name, op, function, *shapes, layouts=(), even=True):
    CASES[name] = Case(op, function, shapes, even=even)
    CASES.update({f"{name}-{layout}": Case(op, function, shapes, layout, even) for layout in layouts})


def labels(like, high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(2)).to(like.device)


def batch_norm(training):
    def function(x, weight, bias, mean, var):
        mean, var = mean.detach().clone(), var.detach().abs().clamp_min(0.5)
        return F.batch_norm(x + 1, mean, var, weight, bias, training), mean, var

    return function


def attention(**options):
    def function(q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, None if mask is None else mask.detach(), **options)

    return function


def conv(function=F.conv2d, **options):
    return lambda *tensors: function(*tensors, **options)


def class_loss(**options):
    def function(x, weight=None):
        target = labels(x, x.shape[1], len(x), *x.shape[2:])
        target[::5] = -100
        return F.nll_loss(x, target, None if weight is None else weight.detach().abs(), **options)

    return function


GAPS, LAST = ("transposed", "strided"), ("channels_last",)
IMAGE, ROWS, HEADS = (4, 16, 20, 20), (150, 130), (3, 4, 80, 16)

case("mm", "mm", torch.mm, (130, 70), (70, 110), layouts=GAPS)
case("addmm", "mm", lambda c, a, b: torch.addmm(c, a, b, beta=-0.5, alpha=2), (110,), (130, 70), (70, 110))
case("addmm_", "mm", lambda c, a, b: c.clone().addmm_(a, b), (130, 110), (130, 70), (70, 110))
case("bmm", "bmm", torch.bmm, (20, 40, 30), (20, 30, 50), layouts=GAPS[:1])
case("baddbmm", "bmm", torch.baddbmm, (20, 1, 50), (20, 40, 30), (20, 30, 50))
case("addbmm", "bmm", torch.addbmm, (90, 80), (3, 90, 30), (3, 30, 80))
case("mv", "mv", torch.mv, (5000, 40), (40,))
case("addmv", "mv", torch.addmv, (5000,), (5000, 40), (40,))

case("conv", "conv", conv(padding=1), IMAGE, (48, 16, 3, 3), (48,), layouts=(*LAST, "strided"))
case("conv_1x1_stride", "conv", conv(stride=2), (4, 40, 24, 24), (40, 40, 1, 1))
case("conv_stride", "conv", conv(stride=2, padding=3), (3, 3, 61, 45), (16, 3, 7, 7), layouts=LAST)
case("conv_patches", "conv", conv(stride=4), (3, 3, 64, 64), (32, 3, 4, 4), (32,))
case("conv_dilated", "conv", conv(dilation=(2, 1), padding=(2, 0)), (3, 8, 40, 30), (16, 8, 3, 2))
case("conv_grouped", "conv", conv(groups=4, padding=1), IMAGE, (24, 4, 3, 3), (24,), layouts=LAST)
case("conv_depthwise", "conv", conv(groups=96, padding=1), (3, 96, 12, 12), (96, 1, 3, 3), (96,))
case(
    "conv_transposed",
    "conv",
    conv(F.conv_transpose2d, stride=2, output_padding=1),
    IMAGE,
    (16, 6, 3, 3),
    (6,),
)
case("conv_transposed_grouped", "conv", conv(F.conv_transpose2d, groups=2), IMAGE, (16, 6, 2, 2), (12,))
case("conv1d", "conv", conv(F.conv1d, stride=3, padding=2), (3, 8, 2000), (32, 8, 5), (32,))
case("conv3d", "conv", conv(F.conv3d, padding=1), (2, 4, 12, 10, 10), (8, 4, 3, 3, 3))

case("batch_norm", "batch_norm", batch_norm(True), (8, 96, 9, 9), *[(96,)] * 4, layouts=(*LAST, "strided"))
case("batch_norm_eval", "batch_norm", batch_norm(False), (8, 96, 9, 9), *[(96,)] * 4, layouts=LAST)
case("batch_norm_rows", "batch_norm", batch_norm(True), (512, 130), *[(130,)] * 4)
case("instance_norm", "batch_norm", F.instance_norm, (8, 24, 20, 20))
case(
    "layer_norm",
    "layer_norm",
    lambda x, w, b: F.layer_norm(x, [900], w, b),
    (3, 14, 900),
    (900,),
    (900,),
    layouts=GAPS,
)
case("layer_norm_2d", "layer_norm", lambda x, w: F.layer_norm(x + 3, [40, 6], w), (200, 40, 6), (40, 6))
case(
    "group_norm",
    "group_norm",
    lambda x, w, b: F.group_norm(x, 4, w, b),
    (24, 24, 16, 16),
    (24,),
    (24,),
    layouts=LAST,
)
case("rms_norm", "mean", lambda x, w: F.rms_norm(x, [130], w, 1e-6), ROWS, (130,))

case("softmax", "softmax", lambda x: x.softmax(-1), (8, 40, 130), layouts=GAPS)
case("softmax_peaked", "softmax", lambda x: (4 * x).softmax(-1), (8, 40, 130), layouts=GAPS, even=False)
case("softmax_dim0", "softmax", lambda x: x.softmax(0), (40, 30, 40))
case("log_softmax", "softmax", lambda x: x.log_softmax(1), (60, 1000))
case("nll_loss", "nll_loss", class_loss(), (600, 200))
case("nll_loss_rows", "nll_loss", class_loss(reduction="none"), (600, 200), (200,))
case("nll_loss_image", "nll_loss", class_loss(reduction="sum"), (16, 16, 20, 20))
case("mse_loss", "mse_loss", lambda a, b: F.mse_loss(a, b, reduction="none"), ROWS, ROWS)
case("huber_loss", "huber_loss", F.huber_loss, ROWS, ROWS)
case(
    "logits_loss",
    "binary_cross",
    lambda a, b: F.binary_cross_entropy_with_logits(a, b.detach().sigmoid()),
    ROWS,
    ROWS,
)

case("sum", "sum", lambda x: x.sum(1), (90, 40, 90), layouts=GAPS)
case("sum_kept", "sum", lambda x: x.sum((0, -1), keepdim=True), (10, 5000, 6))
case("sum_all", "sum", lambda x: x.abs().sum(), ROWS)
case("mean", "mean", lambda x: x.mean((2, 3)), (50, 100, 5, 5), layouts=LAST)
case("cumsum", "cumsum", lambda x: x.cumsum(1), (900, 130))
case("norm", "norm", lambda x: x.norm(dim=1), (5000, 40))
case("var_mean", "var_mean", lambda x: torch.var_mean(x + 2, 1), (5000, 40))
case("std", "std", lambda x: x.std(0), (40, 5000))
case("avg_pool", "avg_pool", lambda x: F.avg_pool2d(x, 3, 2, 1), (8, 24, 20, 20), layouts=LAST)
case("adaptive_pool", "avg_pool", lambda x: F.adaptive_avg_pool2d(x, 7), (8, 24, 20, 20))
case("max_pool", "max_pool", lambda x: F.max_pool2d(x, 3, 2, 1), (8, 24, 20, 20), layouts=LAST)

case(
    "index_add", "index_add", lambda a, b: a.index_add(0, labels(a, 150, 600), b, alpha=-2), ROWS, (600, 130)
)
case("scatter_add", "scatter_add", lambda a, b: a.scatter_add(1, labels(a, 130, *ROWS), b), ROWS, ROWS)
case("index_put", "index_put", lambda a, b: a.index_put((labels(a, 150, 300),), b, True), ROWS, (300, 130))
case("embedding", "embedding_dense", lambda w: F.embedding(labels(w, 900, 8, 100), w), (900, 130))

case("attention", "attention", attention(), HEADS, HEADS, HEADS)
case("attention_causal", "attention", attention(is_causal=True, scale=0.2), HEADS, *[(3, 4, 200, 16)] * 2)
case("attention_mask", "attention", attention(), *[(4, 4, 128, 16)] * 3, (4, 1, 128, 128))
case("attention_grouped", "attention", attention(enable_gqa=True), (6, 4, 128, 16), *[(6, 2, 128, 16)] * 2)

case("add", "add", lambda a, b: a.add(b, alpha=0.3), (30, 1, 130), (20, 1), layouts=GAPS)
case("mul_", "mul", lambda a, b: a.clone()[:, ::2].mul_(b), ROWS, (65,))
case("div", "div", lambda a, b: a / (b.detach().abs() + 0.5), ROWS, ROWS, layouts=GAPS[:1])
case("addcmul", "addcmul", lambda a, b, c: a.addcmul(b, c, value=0.1), ROWS, ROWS, ROWS)
case("lerp", "lerp", lambda a, b: a.lerp(b, 0.1), ROWS, ROWS)
case("pow", "pow", lambda x: x.abs().add(0.25) ** 1.7, ROWS)
case("exp", "exp", torch.exp, IMAGE, layouts=LAST)
case("gelu_tanh", "gelu", lambda x: F.gelu(3 * x, approximate="tanh"), ROWS)
for _name in ("gelu", "silu", "mish", "tanh", "sigmoid"):
    case(_name, _name, getattr(F, _name), ROWS)
