"""Layers and losses against PyTorch's of the same name, with its weights loaded."""

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import ofx
from ofx import nn

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def as_torch(values):
    return ofx.tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, values)


def assert_close(got, want):
    for one, other in zip(ofx.tree.leaves(got), ofx.tree.leaves(want), strict=True):
        np.testing.assert_allclose(one, other.detach().numpy(), rtol=2e-4, atol=2e-5, strict=True)


IMAGES, SEQUENCES = normal(2, 4, 9, 8), normal(5, 3, 4)
MASKS = {
    "key_padding_mask": np.arange(5) > [[4], [2], [3]],
    "attn_mask": np.eye(5, k=1, dtype=bool),
    "need_weights": True,
}
# The name, its arguments and options, and the arguments and options of the call.
LAYERS = [
    ("Linear", (4, 3), {}, (SEQUENCES,), {}),
    ("Embedding", (5, 3, 1), {}, (np.array([[0, 1], [4, 1]]),), {}),
    ("Conv1d", (4, 6, 4), {"padding": "same"}, (IMAGES[0, ..., 0],), {}),
    ("Conv2d", (4, 6, (3, 2), 2, 1, (2, 1), 2), {}, (IMAGES,), {}),
    ("Conv3d", (2, 3, 2), {"bias": False}, (IMAGES[None],), {}),
    ("ConvTranspose2d", (4, 6, (3, 2), 2, (1, 0), 1, 2), {"dilation": (1, 2)}, (IMAGES,), {}),
    ("ConvTranspose1d", (4, 2, 2, 3, 2), {}, (IMAGES[..., 0],), {}),
    ("MaxPool2d", (3, 2, 1), {}, (IMAGES,), {}),
    ("AvgPool2d", (3, (1, 2), 1), {}, (IMAGES,), {}),
    ("AdaptiveAvgPool2d", ((4, 2),), {}, (IMAGES,), {}),
    ("LayerNorm", ((9, 8),), {}, (IMAGES,), {}),
    ("RMSNorm", (8,), {}, (IMAGES,), {}),
    ("GroupNorm", (2, 4), {}, (IMAGES,), {}),
    ("BatchNorm2d", (4,), {}, (IMAGES,), {}),
    ("MultiheadAttention", (4, 2), {}, (SEQUENCES, SEQUENCES, -SEQUENCES), MASKS),
    ("LSTM", (4, 3, 2), {"bidirectional": True, "batch_first": True}, (SEQUENCES,), {}),
    ("GRU", (4, 3, 2, False), {}, (SEQUENCES[:, 0], normal(2, 3)), {}),
]


@pytest.mark.parametrize(("name", "sizes", "options", "args", "kwargs"), LAYERS, ids=[case[0] for case in LAYERS])
def test_layer_gives_the_same_values_gradients_and_buffers(name, sizes, options, args, kwargs):
    theirs = getattr(torch.nn, name)(*sizes, **options)
    has_key = not ("Norm" in name or "Pool" in name)
    ours = getattr(nn, name)(*sizes, **options, **{"key": ofx.random.key(0)} if has_key else {})
    for value in theirs.parameters():
        value.data += 0.3 * torch.randn_like(value)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})

    def loss(model):
        result, model = nn.call(model, *args, **kwargs)
        return ofx.numpy.sin(ofx.tree.leaves(result)[0]).sum(), (result, model)

    grads, (got, ours) = ofx.jit(ofx.grad(loss, has_aux=True))(ours)
    want = theirs(*as_torch(args), **as_torch(kwargs))
    assert_close(got, want)
    assert_close(ours.state_dict(), {key: value for key, value in theirs.state_dict().items() if "tracked" not in key})
    if parameters := dict(theirs.named_parameters()):
        ofx.tree.leaves(want)[0].sin().sum().backward()
        assert_close(nn.trainable(grads).state_dict(), {key: value.grad for key, value in parameters.items()})
    assert_close(ours.eval()(*args, **kwargs), theirs.eval()(*as_torch(args), **as_torch(kwargs)))


LOGITS, LABELS = 3 * normal(6, 4), np.array([0, 3, -100, 2, 1, 1])
SHARES = np.asarray(nn.softmax(normal(6, 4)))
CTC = np.array([[1, 1, 2], [3, 2, 0], [2, 2, 2], [0, 0, 0]]), np.array([6, 4, 4, 3]), np.array([3, 2, 3, 0])
LOSSES = [
    ("cross_entropy", LOGITS, (LABELS,), {}),
    ("cross_entropy", LOGITS, (LABELS,), {"weight": abs(normal(4)), "label_smoothing": 0.2}),
    ("cross_entropy", LOGITS, (SHARES,), {"label_smoothing": 0.1, "reduction": "none"}),
    ("binary_cross_entropy_with_logits", 30 * LOGITS, (SHARES,), {"pos_weight": abs(normal(4))}),
    ("mse_loss", LOGITS, (SHARES,), {"reduction": "sum"}),
    ("l1_loss", LOGITS, (SHARES,), {}),
    ("huber_loss", LOGITS, (SHARES,), {"delta": 2.0}),
    ("kl_div", LOGITS, (SHARES,), {"reduction": "sum"}),
    ("ctc_loss", normal(6, 4, 4), CTC, {"zero_infinity": True}),
]


@pytest.mark.parametrize(("name", "x", "args", "options"), LOSSES, ids=[case[0] for case in LOSSES])
def test_loss_gives_the_same_values_and_gradients(name, x, args, options):
    def ours(x):
        value = getattr(nn, name)(nn.log_softmax(x) if name == "ctc_loss" else x, *args, **options)
        return value.sum(), value

    given = torch.tensor(x, requires_grad=True)
    want = getattr(F, name)(
        given.log_softmax(-1) if name == "ctc_loss" else given, *as_torch(args), **as_torch(options)
    )
    want.sum().backward()
    assert_close(ofx.jit(ofx.grad(ours, has_aux=True))(x), (given.grad, want))


def test_files_of_pytorch_load(tmp_path):
    dtypes = [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn]
    safetensors.torch.save_file({str(d): torch.arange(6).reshape(2, 3).to(d) for d in dtypes}, tmp_path / "file")
    loaded = ofx.load(tmp_path / "file")
    for dtype in dtypes:
        assert f"torch.{loaded[str(dtype)].dtype}" == str(dtype)
        assert loaded[str(dtype)].tolist() == torch.arange(6).reshape(2, 3).to(dtype).tolist()
