"""The operators for which it is not enough to run the CUDA kernel and then the CPU's of the same name."""

import torch

aten = torch.ops.aten

# They launch nothing, so their CUDA code does all the work.
UNTOUCHED = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_pin_memory",
    "_reshape_alias",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# Their CUDA code reads its own results on the host. Only the CPU's runs, after a synchronisation.
WAITING = {
    "_linalg_eigh",
    "_linalg_svd",
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "histc",
    "masked_select",
    "nonzero",
    "repeat_interleave",
    "unique_consecutive",
    "unique_dim",
}
CONVOLUTIONS = {"cudnn_convolution", "cudnn_convolution_transpose", "convolution_backward"}
MATRIX_PRODUCTS = {"mm", "addmm", "bmm"}
# cuDNN cannot start without a card. Only the CPU's code runs.
CUDNN = CONVOLUTIONS | {"cudnn_batch_norm", "cudnn_batch_norm_backward"}
BITS_DROPPED_BY_TF32 = 13


def allows_tf32(name):
    if name in CONVOLUTIONS:
        return torch.backends.cudnn.conv.fp32_precision == "tf32"
    return name in MATRIX_PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"


def to_tf32(value):
    """Round a factor of a product. A bias stays as it is."""
    if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.dim() > 1):
        return value
    unit = 1 << BITS_DROPPED_BY_TF32
    return ((value.view(torch.int32) + unit // 2) & -unit).view(torch.float32)


def convolution(x, weight, padding, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(padding), groups)


def transposed_convolution(x, weight, padding, output_padding, stride, dilation, groups, *_):
    return aten.convolution(x, weight, None, stride, padding, dilation, True, output_padding, groups)


def depthwise_convolution(x, weight, _kernel_size, bias, stride, padding, dilation):
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0, 0], x.shape[1])


def batch_norm(*arguments):
    reserve = torch.empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(*arguments), reserve


def batch_norm_backward(x, grad, weight, running_mean, running_var, mean, inverse_sd, eps, _reserve):
    statistics = running_mean, running_var, mean, inverse_sd
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def flash_attention(query, key, value, dropout=0.0, is_causal=False, *_, scale=None):
    return efficient_attention(query, key, value, None, False, dropout, is_causal, scale=scale)


def efficient_attention(query, key, value, mask, _log_sum_exp, dropout=0.0, is_causal=False, *, scale=None):
    if mask is not None or dropout or is_causal:
        raise NotImplementedError("the CUDA stand-in has attention only without masks and dropout")
    return [_attention_weights(query, key, scale) @ value.float()]


def attention_backward(grad, query, key, value, *_, scale=None):
    weights = _attention_weights(query, key, scale)
    grad_weights = grad.float() @ value.float().mT
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))
    grad_products = _scale(query, scale) * grad_scores
    return grad_products @ key.float(), grad_products.mT @ query.float(), weights.mT @ grad.float()


def _attention_weights(query, key, scale):
    return (_scale(query, scale) * query.float() @ key.float().mT).softmax(-1)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


# For the operators that the CPU does not have.
CPU_VERSIONS = {
    "_conv_depthwise2d": depthwise_convolution,
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": attention_backward,
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_flash_attention_backward": attention_backward,
    "cudnn_batch_norm": batch_norm,
    "cudnn_batch_norm_backward": batch_norm_backward,
    "cudnn_convolution": convolution,
    "cudnn_convolution_transpose": transposed_convolution,
}
