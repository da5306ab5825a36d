"""Quantised and fp8 models against their originals."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from as_loaded import ROUNDING, GroupedLinear, PackedLinear, answer, mlp, rows, squares, with_layer
from common import traced_call
from torchao import quantization as ao
from torchao.float8 import convert_to_float8_training
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.quantize_.common import KernelPreference

from precaudit import check_models, compare

CONFIGS = {
    "int8": ("int8", ao.Int8WeightOnlyConfig()),
    "int8 activations": ("int8", ao.Int8DynamicActivationInt8WeightConfig()),
    "int4 groups": ("int4", ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(32))),
    "int4 packed": ("int4", PrototypeInt4WeightOnlyConfig(group_size=32)),
    "fp8": ("fp8_e4m3", ao.Float8WeightOnlyConfig()),
}


def quantised(name, dtype=torch.float32):
    model = mlp().to(dtype)
    ao.quantize_(model, CONFIGS[name][1])
    return model


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchao_is_reduced_precision_with_each_layers_error(name, dtype):
    diff = check_models(mlp(), quantised(name, dtype), rows())
    assert answer(diff) == ROUNDING
    assert (diff.findings, diff.amplifier) == ((), None)
    assert not any(each.saturated for each in diff.rounded)
    weights = {each.site.module: each for each in diff.rounded if each.is_quantised and each.name}
    assert {module: each.format for module, each in weights.items()} == dict.fromkeys("024", CONFIGS[name][0])
    used = quantised(name, dtype)[2](torch.eye(64, dtype=dtype)).double() - mlp()[2].bias
    true = mlp()[2].weight.t()
    if dtype is torch.float32 and "activations" not in name:  # which would round the identity too
        assert weights["2"].error == pytest.approx(((used - true).norm() / true.norm()).item(), rel=0.2)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_wrong_scale_is_a_bug_at_its_layer(name):
    model = quantised(name)
    weight = model[2].weight
    (weight.scale if hasattr(weight, "scale") else weight.scale_and_zero).mul_(1.1)
    diff = check_models(mlp(), model, rows())
    assert (diff.verdict, diff.origin.module) == ("different_inputs", "2")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_small_bug_shows_beneath_the_quantisation(name):
    model = quantised(name)
    model[3].approximate = "tanh"
    diff = check_models(model, mlp(), rows())
    assert (diff.verdict, diff.origin.module) == ("different_math", "3")


def test_a_quantised_weight_is_not_expected_to_have_a_gradient():
    diff = check_models(mlp(), quantised("int8"), rows(), squares)
    assert answer(diff) == ROUNDING
    assert any("quantised" in line for line in diff.skipped)


def test_two_quantised_models_have_no_original_between_them():
    assert check_models(quantised("int8"), quantised("int8"), rows()).verdict == "identical"
    assert check_models(quantised("int8"), quantised("int4 groups"), rows()).verdict == "undetermined"


@pytest.mark.parametrize(
    "configs",
    [
        [
            ao.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=ao.PerGroup(size))
            for size in (32, 64)
        ],
        [
            MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED, scaling_mode=mode)
            for mode in (ScaleCalculationMode.FLOOR, ScaleCalculationMode.RCEIL)
        ],
    ],
    ids=["groups", "scales"],
)
def test_one_format_with_other_levels_is_not_called_a_bug(configs):
    a, b = (mlp().bfloat16() for _ in configs)
    for model, config in zip((a, b), configs, strict=True):
        ao.quantize_(model, config)
    diff = check_models(a, b, rows())
    assert diff.verdict == "undetermined" and "with the original" in diff.remedy


def test_the_same_levels_with_another_scale_are_other_weights():
    model = quantised("int8")
    model[2].weight.scale.mul_(1.1)
    assert check_models(quantised("int8"), model, rows()).verdict == "different_inputs"


def test_fp8_training():
    model = convert_to_float8_training(mlp())
    diff = check_models(mlp(), model, rows(), squares, steps=2)
    assert answer(diff) == ROUNDING
    assert {each.format for each in diff.rounded} == {"fp8_e4m3", "fp8_e5m2"}
    model[1].approximate = "tanh"
    assert check_models(mlp(), model, rows(), squares).origin.module == "1"


def test_groups_by_hand_and_a_wrong_zero_point(device):
    model = with_layer(GroupedLinear).to(device)
    assert answer(check_models(mlp().to(device), model, rows())) == ROUNDING
    model[2].offset = 1
    diff = check_models(mlp().to(device), model, rows())
    assert (diff.verdict, diff.origin.module) == ("different_math", "2")


class RowMaximaLinear(torch.nn.Module):
    """As in bitsandbytes: int8 by way of fp16, whose scales are the rows' maxima and are no buffer."""

    def __init__(self, linear, factor=1.0, in_sight=True):
        super().__init__()
        weight, self.bias = linear.weight.detach().half().float(), linear.bias
        maxima = weight.abs().amax(1)
        self.weight = torch.nn.Parameter((weight * 127 / maxima[:, None]).round().to(torch.int8), False)
        self.maxima = lambda: maxima * factor
        if in_sight:
            self.weight.SCB = self.maxima()

    def forward(self, x):
        return F.linear(x, self.weight * (self.maxima()[:, None] / 127), self.bias)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({}, "reduced_precision"), ({"factor": 1.1}, "different_inputs"), ({"in_sight": False}, "undetermined")],
)
def test_scales_that_are_no_buffer(options, verdict):
    diff = check_models(mlp(), with_layer(lambda linear: RowMaximaLinear(linear, **options)), rows())
    assert (diff.verdict, diff.origin.module) == (verdict, "2")


def test_a_packing_that_cannot_be_read_is_undetermined():
    diff = check_models(mlp(), with_layer(PackedLinear), rows())
    assert (diff.verdict, diff.origin.module) == ("undetermined", "2")


WEIGHT = torch.randn(48, 64, generator=torch.Generator().manual_seed(2))
STEP = WEIGHT.abs().amax(1, keepdim=True) / 127


def plain(x):
    return F.linear(x, WEIGHT)


def by_hand(step=STEP, back=None, zero=0, zero_back=None):
    def function(x):
        levels = ((WEIGHT / step).round() + zero).clamp(zero - 128, zero + 127).to(torch.int16)
        centred = levels - (zero if zero_back is None else zero_back)
        return F.linear(x, centred * (step if back is None else back))

    return function


@pytest.mark.parametrize(
    "function",
    [
        by_hand(),
        by_hand(zero=128),
        lambda x: F.linear(x, WEIGHT.div(STEP).clamp_(-127, 127).round_().mul_(STEP)),
        lambda x: F.linear(x, (WEIGHT / STEP).round()) * STEP.t(),
        lambda x: F.linear(x, torch.fake_quantize_per_tensor_affine(WEIGHT, 0.03, 0, -128, 127)),
    ],
)
def test_quantising_inside_the_trace(function):
    assert answer(check_models(plain, function, rows())) == ROUNDING


@pytest.mark.parametrize("function", [by_hand(back=STEP * 127 / 128), by_hand(zero=128, zero_back=127)])
def test_scaling_back_otherwise_is_a_bug(function):
    assert check_models(plain, function, rows()).verdict == "different_math"


def test_saturated_and_flushed_shares():
    diff = check_models(plain, by_hand(step=STEP / 2), rows())
    levels = WEIGHT / (STEP / 2)
    (found,) = diff.rounded
    assert found.saturated == pytest.approx(((levels.round() > 128) | (levels.round() < -129)).float().mean())
    assert found.flushed == pytest.approx((levels.round() == 0).float().mean())
    assert diff.harmful
    assert f"{found.saturated:.1%}" in str(diff)


def test_a_clamp_before_an_fp8_cast_is_its_saturation():
    def through_fp8(x):
        return (x * 300).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 300

    diff = check_models(lambda x: x, through_fp8, rows())
    assert answer(diff) == ROUNDING
    assert diff.rounded[0].saturated == pytest.approx((rows().abs() * 300 > 476).float().mean())


def test_weights_that_were_quantised_and_turned_back_into_floats():
    model = mlp()
    weight = model[2].weight.data
    step = weight.abs().amax(1, keepdim=True) / 7
    weight.copy_((weight / step).round() * step)
    diff = check_models(mlp(), model, rows())
    assert (*answer(diff), diff.rounded[0].format) == (*ROUNDING, "int4")
    weight.mul_(7 / 7.3)
    assert check_models(mlp(), model, rows()).verdict == "different_inputs"


def test_two_quantisers_are_compared_as_they_are():
    def along(dim):
        return lambda x: by_hand(step=WEIGHT.abs().amax(dim, keepdim=True) / 127)(x)

    assert check_models(along(1), along(0), rows()).verdict == "different_math"


def test_of_two_scales_for_one_format_the_poorer_is_reduced_precision():
    def through_fp8(gain):
        return lambda x: (x * gain).to(torch.float8_e4m3fn).float() / gain

    diff = check_models(through_fp8(100), through_fp8(0.01), rows())
    assert (diff.verdict, diff.origin_run) == ("reduced_precision", "b")


def test_plain_traces_do_not_call_a_quantiser_a_bug():
    x = rows()
    diff = compare(traced_call(lambda: plain(x)), traced_call(lambda: by_hand()(x)))
    assert (diff.verdict, diff.origin.op) == ("undetermined", "aten.round")


def test_the_package_imports_neither_torchao_nor_peft():
    code = (
        "import sys, torch, precaudit; precaudit.check_models(torch.sin, torch.sin, torch.ones(2));"
        "assert not {'torchao', 'peft'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def dequantised(levels):
    return lambda x: F.linear(x, levels(WEIGHT / STEP) * STEP)


@pytest.mark.parametrize(
    ("levels", "verdict"),
    [
        (lambda t: (t + 0.5).floor(), "reduced_precision"),
        (lambda t: t.round().minimum(torch.tensor(63.0)).maximum(torch.tensor(-64.0)), "reduced_precision"),
        # Each row's peak is a whole level, so the rounding of STEP, which only b has, tips it too.
        (lambda t: t.floor(), "undetermined"),
        (lambda t: t.round().to(torch.int8).to(torch.uint8), "different_math"),
        (lambda t: t.round().clamp(0, 255), "different_math"),
        (lambda t: (t + torch.rand_like(t)).floor(), "undetermined"),
    ],
    ids=["half up", "one-sided clamps", "floor", "wraps", "no zero point", "stochastic"],
)
def test_other_ways_to_reach_the_levels(levels, verdict):
    assert check_models(plain, dequantised(levels), rows()).verdict == verdict


def test_flooring_for_rounding_is_a_bug():
    diff = check_models(plain, lambda x: F.linear(x, (WEIGHT / 0.03).floor() * 0.03), rows())
    assert diff.verdict == "different_math"


def test_clipping_before_the_scale_is_not_called_a_bug():
    diff = check_models(plain, lambda x: F.linear(x, (WEIGHT.clamp(-2, 2) / 0.02).round() * 0.02), rows())
    assert diff.verdict == "undetermined"
    assert "after dividing by the scale" in diff.remedy


@pytest.mark.parametrize(("factor", "verdict"), [(1, "reduced_precision"), (127 / 128, "different_inputs")])
def test_int8_weights_that_are_stored_in_bf16(factor, verdict):
    model = mlp()
    weight = model[2].weight.data
    step = weight.abs().amax(1, keepdim=True) / 127
    weight.copy_((weight / step).round() * step * factor)
    assert check_models(mlp(), model.bfloat16(), rows()).verdict == verdict


def test_floats_on_the_grid_of_an_unknown_scheme():
    model = mlp()
    model[2].weight.data = (model[2].weight.data / 0.0123).round() * 0.0123
    assert check_models(mlp(), model, rows()).verdict == "undetermined"


def test_int8_against_bf16_of_the_same_original():
    assert answer(check_models(mlp().bfloat16(), quantised("int8"), rows())) == ROUNDING


@pytest.mark.parametrize(("halved", "verdict"), [(False, "reduced_precision"), (True, "different_inputs")])
def test_mxfp8_whose_scales_are_stored_in_tiles(halved, verdict):
    model, narrow = mlp().bfloat16(), mlp().bfloat16()
    config = MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED)
    ao.quantize_(narrow, config, lambda module, name: name == "2")
    if halved:
        narrow[2].weight.scale.view(torch.uint8).view(-1)[0] -= 1
    with torch.no_grad():
        diff = check_models(model, narrow, rows().bfloat16())
    assert (diff.verdict, diff.origin.module) == (verdict, "2")
