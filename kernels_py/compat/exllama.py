"""ExLlama's native functions, and its ext_* wrappers around them (docs/reference/compat.md).

The native functions take positional arguments, and all but `make_q4` return None. The wrappers also take
keywords, and keep the leading axes of x. x is float16 or bfloat16, and outputs and dense matrices have its
dtype. An output may overlap x. Results never require a gradient.

In the fused steps `q4_attn`, `q4_attn_2` and `q4_mlp`, a projection is a handle and a LoRA, such as `q_proj`,
`q_a` and `q_b`, and is computed as in `q4_matmul_lora`. Without a LoRA, pass None or a meta tensor for both
matrices. `lora_temp` is ignored. Every tensor has the dtype of x, the norm's weight and the rotary tables
included.
"""

import math

import torch

from kernels_py._base.arguments import reject
from kernels_py.compat import _dense
from kernels_py.compat._dense import column_remap, half_matmul, half_matmul_cublas, rms_norm, rope_
from kernels_py.compat._fused import q4_attn, q4_attn_2, q4_mlp
from kernels_py.compat._handles import EXL
from kernels_py.compat._in_place import writes
from kernels_py.compat._penalties import apply_rep_penalty, rep_penalty
from kernels_py.compat._q4 import make_q4, q4_matmul

__all__ = [
    "apply_rep_penalty",
    "column_remap",
    "ext_apply_rep_penalty_mask_cpu",
    "ext_half_matmul",
    "ext_make_q4",
    "ext_q4_matmul",
    "ext_rep_penalty_mask_cpu",
    "ext_rms_norm",
    "ext_rms_norm_",
    "ext_rope_",
    "half_matmul",
    "half_matmul_cublas",
    "make_q4",
    "prepare_buffers",
    "q4_attn",
    "q4_attn_2",
    "q4_matmul",
    "q4_matmul_lora",
    "q4_mlp",
    "rep_penalty",
    "rms_norm",
    "rope_",
    "set_tuning_params",
]


def prepare_buffers(
    device: torch.device,
    temp_state: torch.Tensor,
    temp_mlp: torch.Tensor,
    temp_zeros_float: torch.Tensor,
    temp_dq: torch.Tensor,
    /,
) -> None:
    """Does nothing: no function here needs scratch from its caller."""


def set_tuning_params(
    matmul_recons_thd: int,
    fused_mlp_thd: int,
    sdp_thd: int,
    matmul_fused_remap: bool,
    rmsnorm_no_half2: bool,
    rope_no_half2: bool,
    matmul_no_half2: bool,
    silu_no_half2: bool,
    concurrent_streams: bool,
    /,
) -> None:
    """Does nothing: the planner picks the kernels."""


@writes("out", "lora_temp")
def q4_matmul_lora(
    x: torch.Tensor,
    handle: int,
    out: torch.Tensor,
    lora_A: torch.Tensor,
    lora_B: torch.Tensor,
    lora_temp: torch.Tensor,
    /,
) -> None:
    """Writes x @ lora_A to `lora_temp`, and x @ W + lora_temp @ lora_B to `out`, with no scaling factor.

    x @ W is rounded to the dtype of x before the addition, so `out` carries one more rounding than
    `q4_matmul`'s.
    """
    rank = _dense.count_columns("lora_A", lora_A, x)
    _dense.expect_like_x("lora_B", lora_B, x, (rank, EXL.matrix(handle).n))
    _dense.expect_like_x("lora_temp", lora_temp, x, (x.shape[0], rank))
    low_rank = _dense.float32_matmul(x, lora_A)  # first, because `out` may overlap x
    q4_matmul(x, handle, out)
    lora_temp.copy_(low_rank)
    out.add_(_dense.float32_matmul(lora_temp, lora_B))


def _as_rows(x: torch.Tensor) -> torch.Tensor:
    _dense.expect_activations(x)
    if x.dim() == 0:
        reject("x", "shape [..., K]", [])
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def ext_make_q4(
    qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor, g_idx: torch.Tensor | None, device: int
) -> int:
    """`make_q4`, also by keyword. An absent `g_idx` is None."""
    return make_q4(qweight, qzeros, scales, g_idx, device)


def ext_q4_matmul(
    x: torch.Tensor,
    q4: int,
    q4_width: int,
    lora_A: torch.Tensor | None = None,
    lora_B: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns x [..., K] @ W as [..., N], plus x @ lora_A @ lora_B if given. `q4_width` must be N."""
    rows, n = _as_rows(x), EXL.matrix(q4).n
    if q4_width != n:
        reject("q4_width", f"the matrix's N = {n}", q4_width)
    out = rows.new_empty(rows.shape[0], n)
    if lora_A is None and lora_B is None:
        q4_matmul(rows, q4, out)
    elif lora_A is None or lora_B is None:
        reject("lora_A and lora_B", "both or neither", "one")
    else:
        lora_temp = rows.new_empty(rows.shape[0], _dense.count_columns("lora_A", lora_A, rows))
        q4_matmul_lora(rows, q4, out, lora_A, lora_B, lora_temp)
    return out.view(*x.shape[:-1], n)


@torch.no_grad()
def ext_half_matmul(x: torch.Tensor, w: torch.Tensor, cublas: bool = False) -> torch.Tensor:
    """x [..., K] @ w [K, N]. `cublas` is ignored."""
    rows = _as_rows(x)
    n = _dense.count_columns("w", w, rows)
    return _dense.float32_matmul(rows, w).to(x.dtype).view(*x.shape[:-1], n)


def ext_rms_norm(x: torch.Tensor, w: torch.Tensor, epsilon: float) -> torch.Tensor:
    """`rms_norm` into a new tensor."""
    _dense.expect_activations(x)
    out = x.new_empty(x.shape)
    rms_norm(x, w, out, epsilon)
    return out


def ext_rms_norm_(x: torch.Tensor, w: torch.Tensor, epsilon: float) -> None:
    """`rms_norm` in place."""
    rms_norm(x, w, x, epsilon)


def ext_rope_(
    x: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor, past_len: int, num_heads: int, head_dim: int
) -> None:
    """`rope_`, taking keywords too."""
    rope_(x, sin, cos, past_len, num_heads, head_dim)


def ext_rep_penalty_mask_cpu(
    vocab_size: int, sequence: torch.Tensor, penalty_max: float, sustain: int, decay: int
) -> torch.Tensor:
    """`rep_penalty` into a new mask."""
    if vocab_size < 1:
        reject("vocab_size", "1 or more", vocab_size)
    rep_mask = torch.empty(vocab_size, dtype=torch.float32, device="cpu")
    rep_penalty(sequence, rep_mask, penalty_max, sustain, decay)
    return rep_mask


def ext_apply_rep_penalty_mask_cpu(
    sequence: torch.Tensor, penalty_max: float, sustain: int, decay: int, logits: torch.Tensor
) -> None:
    """`apply_rep_penalty`, taking keywords too."""
    apply_rep_penalty(sequence, penalty_max, sustain, decay, logits)
