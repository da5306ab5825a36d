"""CUDA's autocast policy: what it does to the arguments of each op.

Torch lists most ops in `ATen/autocast_mode.h`. Even a CPU build registers CUDA's autocast kernels, so
the installed version decides which entries apply, and the tests hold every entry against it.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precaudit._torch import OpOverload, schema

Policy = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]


def _eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and x.is_floating_point() and x.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(x, dtype) for x in value]
    return value.to(dtype) if _eligible(value) else value


def _call_in(dtype: torch.dtype, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*_cast(args, dtype), **{name: _cast(x, dtype) for name, x in kwargs.items()})


def lower(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call_in(torch.get_autocast_dtype("cpu"), func, args, kwargs)


def fp32(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call_in(torch.float32, func, args, kwargs)


def widest(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wide = any(_eligible(x) and x.dtype == torch.float32 for x in args)
    return (fp32 if wide else lower)(func, args, kwargs)


def fp32_result(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Ask for an fp32 result, unless the caller asked for a dtype."""
    position = [argument.name for argument in schema(func).arguments].index("dtype")
    asked = args[position] if position < len(args) else kwargs.get("dtype")
    if asked is not None or not _eligible(args[0]):
        return func(*args, **kwargs)
    return func(*args[:position], **kwargs | {"dtype": torch.float32})


def refuse(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. Use "
        "binary_cross_entropy_with_logits or BCEWithLogitsLoss, or compute the loss under "
        "torch.autocast(x.device.type, enabled=False)."
    )


def unknown(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For an op that a later torch autocasts."""
    warnings.warn(f"CUDA's autocast policy for {func} is new to precaudit and is not emulated", stacklevel=2)
    return func(*args, **kwargs)


_OPS: dict[Policy, str] = {
    lower: """
        _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm
        addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d conv_transpose3d convolution cudnn_convolution cudnn_convolution_transpose einsum
        gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell
        rnn_tanh_cell scaled_dot_product_attention _cudnn_rnn gru lstm rnn_relu rnn_tanh
    """,
    fp32: """
        _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits cdist cosh
        cosine_embedding_loss cosine_similarity dist erfinv exp expm1 frobenius_norm group_norm
        hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log log10 log1p log2 logsumexp
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss
        nll_loss2d norm nuclear_norm pdist poisson_nll_loss pow reciprocal renorm rms_norm rsqrt sinh
        smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss upsample_bicubic2d
        upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_trilinear3d linalg_matrix_sqrth
    """,
    fp32_result: "cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum",
    widest: "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot",
    refuse: "binary_cross_entropy",
}

POLICIES = {name: policy for policy, names in _OPS.items() for name in names.split()}

RECURRENT = {
    f"{name}.{overload}" for name in ("gru", "lstm", "rnn_relu", "rnn_tanh") for overload in ("input", "data")
}
"""On CUDA these become `_cudnn_rnn`, which autocasts. The CPU has no such op, so they stand in for it."""
