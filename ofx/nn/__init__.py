"""The functions and layers that neural networks are made of."""

from ofx.nn import initializers
from ofx.nn.activations import (
    celu,
    elu,
    gelu,
    glu,
    hard_sigmoid,
    hard_silu,
    hard_swish,
    hard_tanh,
    identity,
    leaky_relu,
    log1mexp,
    log_sigmoid,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    soft_sign,
    softplus,
    sparse_plus,
    sparse_sigmoid,
    squareplus,
    swish,
)
from ofx.nn.adapting import add_lora, dequantize, merge_lora, quantize
from ofx.nn.attention import dot_product_attention
from ofx.nn.cache import KVCache
from ofx.nn.calling import call, next_key, update_buffers
from ofx.nn.data.batching import batches
from ofx.nn.data.prefetching import prefetch
from ofx.nn.layers.basic import Dropout, Embedding, Flatten, Linear, Sequential
from ofx.nn.layers.experts import MixtureOfExperts
from ofx.nn.layers.lora import LoRALinear
from ofx.nn.layers.norms import BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, RMSNorm
from ofx.nn.layers.quantized import QuantizedLinear
from ofx.nn.layers.rotary import RotaryEmbedding
from ofx.nn.layers.sequence import GRU, LSTM, MultiheadAttention
from ofx.nn.layers.spatial import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from ofx.nn.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    ctc_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
)
from ofx.nn.module import Module, layouts, trainable, with_trainable
from ofx.nn.normalization import log_softmax, logmeanexp, logsumexp, one_hot, softmax, standardize
from ofx.nn.quantized import get_scaled_dot_general_config, scaled_dot_general, scaled_matmul
from ofx.numpy import tanh

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "BatchNorm",
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d",
    "ConvTranspose3d", "Dropout", "Embedding", "Flatten", "GRU", "GroupNorm", "KVCache", "LSTM", "LayerNorm", "Linear",
    "LoRALinear", "MaxPool1d", "MaxPool2d", "MaxPool3d", "MixtureOfExperts", "Module", "MultiheadAttention",
    "QuantizedLinear", "RMSNorm", "RotaryEmbedding", "Sequential", "add_lora", "batches",
    "binary_cross_entropy_with_logits", "call", "celu", "cross_entropy", "ctc_loss", "dequantize",
    "dot_product_attention", "elu", "gelu", "get_scaled_dot_general_config", "glu", "hard_sigmoid", "hard_silu",
    "hard_swish", "hard_tanh", "huber_loss", "identity", "initializers", "kl_div", "l1_loss", "layouts", "leaky_relu",
    "log1mexp", "log_sigmoid", "log_softmax", "logmeanexp", "logsumexp", "merge_lora", "mish", "mse_loss", "next_key",
    "one_hot", "prefetch", "quantize", "relu", "relu6", "scaled_dot_general", "scaled_matmul", "selu", "sigmoid",
    "silu", "soft_sign", "softmax", "softplus", "sparse_plus", "sparse_sigmoid", "squareplus", "standardize", "swish",
    "tanh", "trainable", "update_buffers", "with_trainable",
]  # fmt: skip
