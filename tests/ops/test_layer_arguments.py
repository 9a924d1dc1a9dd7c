"""The functions of calls.py refuse bad input in the same words on every device."""

import pytest
import torch

from calls import SAMPLES
from support import BF16, refused


def first(tensor):
    return tensor[0]


def scalar(tensor):
    return tensor.flatten()[0]


def bfloat16(tensor):
    return tensor.to(BF16)


def narrower(tensor):
    return tensor[..., :-1]


def shorter(tensor):
    return tensor[:-1]


def deeper(tensor):
    return tensor[None]


def twice(tensor):
    return tensor.repeat(2)


FLOATS = "float16 or bfloat16 or float32"
HEADS = "leading axes of 27 tokens, then whole heads of size 64"
TABLE = "shape [P, R] with R even and at most 64"
EXPERTS = "shape [E, K, N/8] with E > 0 and K > 0"
ROWS = "shape [9, 1, 256] or [9, 2, 256]"
# For each sample: the argument, how it is spoilt, what is expected of it, and what came.
BAD = {
    "norm": [
        ("x", torch.Tensor.double, FLOATS, "float64"),
        ("x", scalar, "shape [..., C]", []),
        ("weight", torch.Tensor.float, "float16", "float32"),
        ("weight", shorter, "shape [128]", [127]),
        ("weight", deeper, "shape [128]", [1, 128]),
        ("out", bfloat16, "float16", "bfloat16"),
        ("out", shorter, "shape [9, 3, 128]", [8, 3, 128]),
    ],
    "activation": [
        ("x", torch.Tensor.int, FLOATS, "int32"),
        ("x", scalar, "shape [..., 2 * d]", []),
        ("x", narrower, "shape [..., 2 * d]", [9, 3, 127]),
        ("out", torch.Tensor.float, "float16", "float32"),
        ("out", narrower, "shape [9, 3, 64]", [9, 3, 63]),
    ],
    "rotary": [
        ("positions", torch.Tensor.int, "int64", "int32"),
        ("query", torch.Tensor.double, FLOATS, "float64"),
        ("query", shorter, HEADS, "shape [8, 3, 4, 64]"),
        ("query", narrower, HEADS, "shape [9, 3, 4, 63]"),
        ("query", torch.flatten, HEADS, "shape [6912]"),
        ("query", scalar, HEADS, "shape []"),
        ("key", bfloat16, "float16", "bfloat16"),
        ("key", lambda t: t.transpose(1, 2), HEADS, "shape [9, 2, 3, 64]"),
        ("head_size", lambda _: 0, "1 or more", 0),
        ("cos_sin_cache", torch.Tensor.float, "float16", "float32"),
        ("cos_sin_cache", first, TABLE, [64]),
        ("cos_sin_cache", narrower, TABLE, [97, 63]),
        ("cos_sin_cache", lambda t: t.repeat(1, 2), TABLE, [97, 128]),
    ],
    "topk": [
        ("gating_output", torch.Tensor.half, "float32", "float16"),
        ("gating_output", deeper, "shape [T, E]", [1, 9, 64]),
        ("topk_weights", torch.Tensor.half, "float32", "float16"),
        ("topk_weights", first, "shape [9, k] with k at most 64", [4]),
        ("topk_weights", shorter, "shape [9, k] with k at most 64", [8, 4]),
        ("topk_weights", lambda t: t.new_empty(9, 65), "shape [9, k] with k at most 64", [9, 65]),
        ("topk_ids", torch.Tensor.long, "int32", "int64"),
        ("topk_ids", narrower, "shape [9, 4]", [9, 3]),
        ("token_expert_indices", torch.Tensor.long, "int32", "int64"),
        ("token_expert_indices", shorter, "shape [9, 4]", [8, 4]),
    ],
    "align": [
        ("topk_ids", torch.Tensor.short, "int32 or int64", "int16"),
        ("num_experts", lambda _: 0, "1 to 4096", 0),
        ("num_experts", lambda _: 4097, "1 to 4096", 4097),
        ("num_experts", lambda _: 2**32 + 3, "1 to 4096", 2**32 + 3),
        ("block_size", lambda _: 0, "1 or more", 0),
        ("sorted_token_ids", torch.Tensor.long, "int32", "int64"),
        ("sorted_token_ids", deeper, "one axis", "shape [1, 57]"),
        ("sorted_token_ids", lambda t: t[:55], "at least 56 elements", 55),
        ("expert_ids", lambda t: t[:6], "at least 7 elements", 6),
        ("num_tokens_post_pad", torch.Tensor.long, "int32", "int64"),
        ("num_tokens_post_pad", shorter, "shape [1]", [0]),
    ],
    "grouped": [
        ("x", torch.Tensor.float, "float16 or bfloat16", "float32"),
        ("x", lambda t: t[:, 0], ROWS, [9, 256]),
        ("x", lambda t: t.repeat(1, 3, 1), ROWS, [9, 3, 256]),
        ("x", shorter, ROWS, [8, 1, 256]),
        ("x", narrower, ROWS, [9, 1, 255]),
        ("qweight", first, EXPERTS, [256, 8]),
        ("qweight", lambda t: t[:0], EXPERTS, [0, 256, 8]),
        ("qweight", lambda t: t[:, :0], EXPERTS, [4, 0, 8]),
        ("qweight", torch.Tensor.long, "int32", "int64"),
        ("scales", bfloat16, "float16 when x is float16", "bfloat16"),
        ("scales", shorter, "shape [4, 4, 64]", [3, 4, 64]),
        ("qzeros", narrower, "shape [4, 4, 8]", [4, 4, 7]),
        ("topk_weights", torch.Tensor.half, "float32", "float16"),
        ("topk_weights", torch.flatten, "shape [T, k]", [18]),
        ("sorted_token_ids", torch.Tensor.long, "int32", "int64"),
        ("expert_ids", deeper, "one axis", "shape [1, 22]"),
        ("num_tokens_post_padded", twice, "shape [1]", [2]),
    ],
}


@pytest.mark.parametrize(
    ("sample", "name", "spoil", "message"),
    [
        pytest.param(
            SAMPLES[sample], name, spoil, f"{name}: expected {expected}, got {got}", id=f"{sample}-{name}"
        )
        for sample, cases in BAD.items()
        for name, spoil, expected, got in cases
    ],
)
def test_bad_arguments(device, sample, name, spoil, message):
    call = sample(device)
    with refused(message):
        call.run(call.fresh(**{name: spoil(call[name])}))
