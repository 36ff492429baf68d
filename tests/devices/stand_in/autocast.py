"""CUDA's autocast, from the lists in PyTorch's `ATen/autocast_mode.h`."""

from functools import partial

import torch

from tests.devices.stand_in.arguments import leaves, mapped_arguments
from tests.devices.stand_in.backend import DEVICE
from tests.devices.stand_in.memory import is_on_device

KEY = "AutocastPrivateUse1"
KEYS = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, KEY))

LOWERED = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
    lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data
"""
IN_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim
"""
IN_FLOAT32_BY_DEFAULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
IN_WIDEST_TYPE = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

FALLBACK = torch.library.Library("_", "IMPL")
_cast_weights = {}
_clear_builtin_cache = torch.clear_autocast_cache


def clear_cache():
    _cast_weights.clear()
    _clear_builtin_cache()


def is_eligible(item):
    return is_on_device(item) and item.is_floating_point() and item.dtype != torch.float64


def cast(dtype, item):
    """A weight is lowered once, and that copy serves until the outermost autocast block ends."""
    if not is_eligible(item) or item.dtype == dtype:
        return item
    is_weight = item.dtype == torch.float32 and item.requires_grad and item.is_leaf and not item._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()):
        return item.to(dtype)
    if id(item) not in _cast_weights:
        _cast_weights[id(item)] = item, item.to(dtype)
    return _cast_weights[id(item)][1]


def lowered(arguments):
    return torch.get_autocast_dtype(DEVICE.type)


def float32(arguments):
    return torch.float32


def float32_by_default(arguments):
    return None if any(isinstance(each, torch.dtype) for each in arguments) else torch.float32


def widest(arguments):
    has_float32 = any(is_eligible(each) and each.dtype == torch.float32 for each in arguments)
    return torch.float32 if has_float32 else lowered(arguments)


def refused(arguments):
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
    )


def run_cast(policy, operator, /, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(KEYS):
        if dtype := policy(leaves((*args, *kwargs.values()))):
            args, kwargs = mapped_arguments(partial(cast, dtype), args, kwargs)
        return operator(*args, **kwargs)


def register(library):
    FALLBACK.fallback(torch.library.fallthrough_kernel, KEY)
    torch.clear_autocast_cache = clear_cache
    for policy, names in (
        (lowered, LOWERED),
        (float32, IN_FLOAT32),
        (float32_by_default, IN_FLOAT32_BY_DEFAULT),
        (widest, IN_WIDEST_TYPE),
        (refused, "binary_cross_entropy"),
    ):
        for full_name in names.split():
            name, _, overload = full_name.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(operator, partial(run_cast, policy, operator), KEY)
