"""IPEX-LLM's rotary functions. Its models also train through them, so they are torch's own ops."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernels_py._base.arguments import (
    expect_dtype,
    expect_on_device_of,
    expect_same_device,
    expect_shape,
    name_of,
    reject,
    take_or_nan,
)

_INDEXED_FAMILIES = (
    "aquila",
    "baichuan",
    "gpt_neox",
    "internlm",
    "llama",
    "mistral",
    "qwen2",
    "qwen2_moe",
    "stablelm",
    "yuan",
)
_FAMILIES = (*_INDEXED_FAMILIES, "llama2", "chatglm")


def _expect_pairs(name: str, x: Tensor) -> None:
    if x.dim() == 0 or x.shape[-1] % 2 != 0:
        reject(name, "a last axis of even length", f"shape {list(x.shape)}")


def rotate_half(x: Tensor) -> Tensor:
    """The halves (a, b) of the last axis become (-b, a)."""
    _expect_pairs("x", x)
    a, b = x.tensor_split(2, -1)
    return torch.cat([-b, a], -1)


def rotate_every_two(x: Tensor) -> Tensor:
    """Each pair (a, b) of neighbours along the last axis becomes (-b, a)."""
    _expect_pairs("x", x)
    a, b = x.unflatten(-1, (x.shape[-1] // 2, 2)).unbind(-1)
    return torch.stack([-b, a], -1).view(x.shape)


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None, model_family: str
) -> tuple[Tensor, Tensor]:
    """Returns new tensors x * cos + rotate(x) * sin, for q and k [B, heads, T, D].

    They are computed in at least float32, and rounded once to the dtype that torch's promotion gives.
    `model_family` picks the rotation and the tables' shape:

    - aquila, baichuan, gpt_neox, internlm, llama, mistral, qwen2, qwen2_moe, stablelm and yuan rotate halves.
      Their tables are [S, D] or [1, 1, S, D], indexed by `position_ids` [B, T]. A position outside 0..S-1
      raises on the CPU. On a GPU or under torch.compile, its token is NaN.
    - llama2 rotates halves, with tables [B, T, D].
    - chatglm rotates neighbours, with tables that broadcast as they are given.
    """
    if model_family not in _FAMILIES:
        reject("model_family", f"one of {', '.join(_FAMILIES)}", repr(model_family))
    expect_on_device_of("q", q, k=k, cos=cos, sin=sin)
    expect_shape("sin", sin, cos.shape)
    if model_family == "chatglm":
        return _turn("q", q, cos, sin, rotate_every_two), _turn("k", k, cos, sin, rotate_every_two)

    if model_family == "llama2":
        if cos.dim() != 3:
            reject("cos", "shape [B, T, D]", list(cos.shape))
        cos, sin = cos[:, None], sin[:, None]
    else:
        cos, sin = _look_up(cos, sin, position_ids)
    return _turn("q", q, cos, sin, rotate_half), _turn("k", k, cos, sin, rotate_half)


def _look_up(cos: Tensor, sin: Tensor, position_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's rows as [B, 1, T, D]."""
    if cos.dim() < 2 or cos.shape[:-2] not in ((), (1, 1)) or cos.shape[-2] == 0:
        reject("cos", "shape [S, D] or [1, 1, S, D] with S >= 1", list(cos.shape))
    if position_ids is None:
        reject("position_ids", "a tensor", None)
    expect_same_device("position_ids", position_ids, "cos", cos)
    expect_dtype("position_ids", position_ids, [torch.int32, torch.int64])
    if position_ids.dim() != 2:
        reject("position_ids", "shape [B, T]", list(position_ids.shape))
    cos, sin = (take_or_nan("position_ids", t.flatten(0, -2), position_ids[:, None]) for t in (cos, sin))
    return cos, sin


def _turn(name: str, x: Tensor, cos: Tensor, sin: Tensor, rotate: Callable[[Tensor], Tensor]) -> Tensor:
    """In at least float32, rounded once to the dtype that the formula would have in torch."""
    if not x.is_floating_point():
        reject(name, "a floating-point tensor", name_of(x.dtype))
    _expect_pairs(name, x)
    sizes = zip(reversed(cos.shape), reversed(x.shape), strict=False)
    if cos.dim() > x.dim() or any(theirs != 1 and theirs != ours for theirs, ours in sizes):
        reject(name, f"a shape to which tables of {list(cos.shape)} broadcast", list(x.shape))
    dtype = torch.promote_types(x.dtype, torch.promote_types(cos.dtype, sin.dtype))
    wide = x.to(torch.promote_types(dtype, torch.float32))
    return (wide * cos + rotate(wide) * sin).to(dtype)


@torch.no_grad()
def make_cache_contiguous_inplaced(cos: Tensor, sin: Tensor) -> None:
    """If `cos` is strided, both tensors move to contiguous storage, keeping their identity and values."""
    if not cos.is_contiguous():
        for table in cos, sin:
            table.set_(table.contiguous())  # type: ignore[call-overload]
