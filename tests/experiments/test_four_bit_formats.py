"""MXFP4, NVFP4 and NF4 models, which their own libraries dequantise, against their originals."""

import os
import sys
from unittest import mock

import pytest
import torch
from as_loaded import ROUNDING, answer, mlp, rows, squares
from common import traced_call
from torchao import quantization as ao
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig, NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization.quantize_.common import KernelPreference

import precaudit
from precaudit import check_models, compare

FP4 = torch.float4_e2m1fn_x2
FORMATS = ("mxfp4", "nvfp4", "nf4")


def quantised(name, dtype=torch.bfloat16, model=None):
    model = (model or mlp()).to(dtype)
    if name == "nf4":
        model[2].weight = torch.nn.Parameter(ao.to_nf4(model[2].weight.detach(), 64, 16), False)
        return model
    config = NVFP4WeightOnlyConfig()
    if name == "mxfp4":
        emulated = KernelPreference.EMULATED
        config = MXDynamicActivationMXWeightConfig(
            activation_dtype=FP4, weight_dtype=FP4, kernel_preference=emulated
        )
    ao.quantize_(model, config, lambda module, name: name == "2")
    return model


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.bfloat16) for name in FORMATS), *((n, torch.float32) for n in FORMATS[1:])],
)
def test_a_correct_one_is_reduced_precision(name, dtype):
    diff = check_models(mlp(), quantised(name, dtype), rows())
    assert (*answer(diff), diff.findings) == (*ROUNDING, ())
    assert not any(each.saturated for each in diff.rounded)
    (weight,) = (each for each in diff.rounded if each.is_quantised and each.name)
    assert (weight.name, weight.format) == ("2.weight", name)
    assert 0.05 < weight.error < 0.2


@pytest.mark.parametrize("name", FORMATS)
def test_a_small_bug_shows_beneath_it(name):
    model = quantised(name)
    model[3].approximate = "tanh"
    diff = check_models(model, mlp(), rows())
    assert (diff.verdict, diff.origin.module) == ("different_math", "3")


def one_scale_off(weight):
    if hasattr(weight, "quantized_scalers"):
        weight.quantized_scalers[0] = -weight.quantized_scalers[0].sign() * 127
    else:
        weight.scale.view(torch.uint8).view(-1)[0] -= 1


def swapped_nibbles(weight):
    codes = (weight.quantized_data if hasattr(weight, "nf4") else weight.qdata).view(torch.uint8)
    codes.copy_(codes << 4 | codes >> 4)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("spoil", [one_scale_off, swapped_nibbles])
def test_a_wrong_scale_or_layout_is_a_bug_at_its_layer(name, spoil):
    model = quantised(name)
    spoil(model[2].weight)
    diff = check_models(mlp(), model, rows())
    assert (diff.verdict, diff.origin.module) == ("different_inputs", "2")
    assert name in diff.difference


@pytest.mark.parametrize(("factor", "verdict"), [(1.1, "different_inputs"), (1.005, "undetermined")])
def test_a_scale_that_a_passage_through_bf16_could_explain_is_not_called_wrong(factor, verdict):
    model = quantised("nvfp4", torch.float32)
    model[2].weight.per_tensor_scale *= factor
    assert check_models(mlp(), model, rows()).verdict == verdict


def test_nf4_scales_that_their_own_quantisation_turns_negative_are_rounding():
    def uneven():
        model = mlp()
        model[2].weight.data *= torch.exp(3 * torch.randn(64, 1))
        return model

    model = quantised("nf4", torch.float32, uneven())
    assert (model[2].weight.get_original_weight() * uneven()[2].weight < 0).any()
    assert answer(check_models(uneven(), model, rows())) == ROUNDING


def test_a_square_weight_that_was_quantised_transposed():
    model = mlp()
    model[2].weight.data = model[2].weight.data.t().contiguous()
    diff = check_models(mlp(), quantised("nvfp4", model=model), rows())
    assert (diff.verdict, diff.origin.module) == ("different_math", "2")


@pytest.mark.parametrize("name", FORMATS)
def test_on_a_device(name, device):
    assert answer(check_models(mlp().to(device), quantised(name, model=mlp().to(device)), rows())) == ROUNDING


@pytest.mark.parametrize("name", FORMATS)
def test_a_compiled_one_is_not_called_a_bug(name):
    """A graph holds the ops on bits themselves, and not the calls that they came from."""
    torch.compiler.reset()
    with torch.no_grad():
        diff = check_models(mlp(), torch.compile(quantised(name), backend="aot_eager"), rows())
    assert diff.verdict == "undetermined"


def test_gradients_pass_through_nf4():
    assert answer(check_models(mlp(), quantised("nf4"), rows(), squares)) == ROUNDING


@pytest.mark.parametrize("name", FORMATS)
def test_a_trace_changes_no_bit_and_leaves_the_library_as_it_was(name):
    model, x, methods = quantised(name), rows().bfloat16(), dict(vars(MXTensor))
    with precaudit.trace(model, reference=mlp(), quiet=True) as run:
        traced = model(x)
    assert torch.equal(traced, model(x))
    assert not run.unaudited
    assert dict(vars(MXTensor)) == methods


def test_without_an_original_it_is_undetermined():
    x, model, narrow = rows().bfloat16(), mlp().bfloat16(), quantised("nvfp4")
    assert compare(traced_call(lambda: model(x)), traced_call(lambda: narrow(x))).verdict == "undetermined"
    assert check_models(narrow, quantised("nvfp4"), x).verdict == "identical"
    assert check_models(narrow, quantised("nf4"), x).verdict == "undetermined"


def test_a_format_that_is_not_recognised_is_undetermined():
    model = mlp().bfloat16()
    emulated = KernelPreference.EMULATED
    config = MXDynamicActivationMXWeightConfig(kernel_preference=emulated)
    ao.quantize_(model, config, lambda module, name: name == "2")
    options = {"act_quant_kwargs": model[2].weight.act_quant_kwargs, "kernel_preference": emulated}
    weight = MXTensor.to_mx(mlp().bfloat16()[2].weight.detach(), "fp6_e2m3", **options)
    model[2].weight = torch.nn.Parameter(weight, False)
    assert check_models(mlp(), model, rows()).verdict == "undetermined"


def test_codes_that_are_read_in_another_way_have_no_shadow():
    model = quantised("nvfp4", torch.float32)
    layer = model[2]
    layer.forward = lambda x: x @ torch.cat([layer.weight.qdata.view(torch.uint8).float()] * 2, 1).t()
    assert check_models(mlp(), model, rows()).verdict == "undetermined"


@pytest.mark.parametrize("scale", [1.0, 1e-4, 1e3])
def test_activations_that_are_quantised_inside_the_trace(scale, device):
    x = rows().to(device) * scale
    diff = check_models(torch.clone, lambda x: NVFP4Tensor.to_nvfp4(x).dequantize(), x)
    assert answer(diff) == ROUNDING


def test_a_quantiser_that_stores_the_wrong_scale(monkeypatch):
    sound = NVFP4Tensor.get_hp_scales
    monkeypatch.setattr(NVFP4Tensor, "get_hp_scales", lambda self: sound(self) * 1.5)
    diff = check_models(torch.clone, lambda x: NVFP4Tensor.to_nvfp4(x).dequantize(), rows())
    assert diff.verdict == "different_math"


@pytest.fixture(scope="module")
def bnb():
    # On some processors it would look for a kernel on the Hugging Face hub.
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        return pytest.importorskip("bitsandbytes")


def with_linear_4bit(bnb, dtype=torch.float32, **options):
    model = mlp().to(dtype)
    layer = bnb.nn.Linear4bit(64, 64, **{"quant_type": "nf4", **options}).to(dtype)
    layer.load_state_dict(model[2].state_dict())
    model[2] = layer.to("cpu")
    return model


@pytest.mark.parametrize("options", [{}, {"compress_statistics": False}, {"quant_type": "fp4"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bitsandbytes_in_training(bnb, options, dtype):
    model = with_linear_4bit(bnb, dtype, **options)
    diff = check_models(mlp(), model, rows(), squares)
    assert (*answer(diff), diff.findings) == (*ROUNDING, ())
    model[3].approximate = "tanh"
    assert check_models(mlp(), model, rows(), squares).origin.module == "3"


@pytest.mark.parametrize("used", [False, True])
def test_bitsandbytes_in_inference_where_it_may_repack_its_weights(bnb, used):
    model, x = with_linear_4bit(bnb, torch.bfloat16).eval(), rows().bfloat16()
    with torch.no_grad():
        expected = with_linear_4bit(bnb, torch.bfloat16).eval()(x)
        if used:
            model(x)
        diff = check_models(mlp().eval(), model, rows())
        assert (*answer(diff), diff.findings) == (*ROUNDING, ())
        assert torch.equal(model(x), expected)


def with_linear_8bit(bnb, dtype, threshold):
    model = mlp().to(dtype)
    layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=threshold).to(dtype)
    layer.load_state_dict(model[2].state_dict())
    model[2] = layer.to("cpu")
    return model.eval()


@pytest.mark.parametrize("threshold", [0.0, 1.0, 100.0], ids=["plain", "outliers", "no outliers"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_bitsandbytes_int8_in_inference_where_it_quantises_its_inputs(bnb, dtype, threshold):
    model = with_linear_8bit(bnb, dtype, threshold)
    diff = check_models(mlp().eval(), model, rows(), squares)
    assert (*answer(diff), diff.findings) == (*ROUNDING, ())
    model[3].approximate = "tanh"
    diff = check_models(mlp().eval(), model, rows())
    assert (diff.verdict, diff.origin.module) == ("different_math", "3")


def test_int8_whose_outliers_depend_on_the_batch(bnb):
    model = with_linear_8bit(bnb, torch.float32, 1.0)
    diff = check_models(lambda x: model(x), lambda x: torch.cat([model(part) for part in x.chunk(4)]), rows())
    assert diff.verdict in ("reduced_precision", "reduction_order")


def test_an_int8_product_that_drops_its_outliers_is_a_bug(bnb):
    model = with_linear_8bit(bnb, torch.float16, 1.0)
    layer, ops = model[2], torch.ops.bitsandbytes

    def forward(x):
        levels, peaks, _ = ops.int8_vectorwise_quant(x, 1.0)
        return ops.int8_scaled_mm(levels, layer.weight.CB, peaks, layer.weight.SCB, layer.bias)

    layer.forward = forward
    diff = check_models(mlp().eval(), model, rows())
    assert (diff.verdict, diff.origin.module) == ("different_math", "2")


def test_bitsandbytes_with_a_wrong_scale_or_layout(bnb):
    scaled, swapped = with_linear_4bit(bnb, compress_statistics=False), with_linear_4bit(bnb)
    scaled[2].weight.quant_state.absmax[3] *= 1.1
    codes = swapped[2].weight.data
    codes.copy_(codes << 4 | codes >> 4)
    for model in (scaled, swapped):
        diff = check_models(mlp(), model, rows())
        assert (diff.verdict, diff.origin.module) == ("different_inputs", "2")
