"""GPTQ and EXL2 matrices, checked and made ready once so that each matmul is a single op."""

from collections.abc import Callable

import torch

from kernels_py._base.arguments import Limit, expect_present, expect_scales_for, expect_size, expect_width
from kernels_py._formats import act_order, exl2, exl2_tables, gptq
from kernels_py._formats.fusion import NO_FUSION, Fusion
from kernels_py._ops import matmul as _ops
from kernels_py._runtime.plans import Problem


class GptqMatrix:
    """Shares the caller's tensors, unless `g_idx` calls for a sorted copy.

    Without a `g_idx`, `choose_group_size` picks from the sizes that the shapes allow, which are in rising
    order: K / groups, and a power of two with a short last group.
    """

    def __init__(
        self,
        qweight: torch.Tensor,
        scales: torch.Tensor,
        qzeros: torch.Tensor,
        g_idx: torch.Tensor | None = None,
        choose_group_size: Callable[[list[int]], int] = min,
    ) -> None:
        expect_present(qweight=qweight, scales=scales, qzeros=qzeros)
        gptq.check(qweight, scales, qzeros, None)
        self.k, self.n, groups = 8 * qweight.shape[0], qweight.shape[1], scales.shape[0]
        if g_idx is None:
            arrangement = act_order.Arrangement(choose_group_size(gptq.possible_sizes(self.k, groups)))
        else:
            arrangement = act_order.arrange(act_order.read_g_idx(g_idx, self.k, groups), groups)
        # Aliases, which stay as they were checked if the caller rebinds a parameter's data.
        self.qweight, self.scales, self.qzeros = qweight.detach(), scales.detach(), qzeros.detach()
        self.group_size, self.has_uneven_groups = arrangement.group_size, arrangement.groups is not None
        self.sources: torch.Tensor | None = None
        if arrangement.sources is not None:
            expect_size("K with its padding", len(arrangement.sources), Limit.DEPTH)
            self.sources = arrangement.sources.to(self.device)
            self.qweight = gptq.take_rows(self.qweight, self.sources.clamp(min=0))
        if arrangement.groups is not None:
            rows = arrangement.groups.to(self.device)
            self.scales, self.qzeros = self.scales[rows], self.qzeros[rows]

    @property
    def device(self) -> torch.device:
        return self.qweight.device

    def matmul(self, x: torch.Tensor, out: torch.Tensor, fusion: Fusion = NO_FUSION) -> None:
        if self.sources is not None:
            expect_width(x, self.k)
        _ops.gptq_gemm(x, self.qweight, self.scales, self.qzeros, self.group_size, self.sources, out, *fusion)

    def problem(self, m: int, dtype: torch.dtype) -> Problem:
        rows = 8 * self.qweight.shape[0]
        return Problem(self.device, m, rows, self.n, self.group_size, dtype, self.scales.dtype, "gptq")


class Exl2Matrix:
    """Shares the caller's q_weight and q_scale, and reads the rest once. `q_scale_max` is already divided."""

    def __init__(
        self,
        q_weight: torch.Tensor,
        q_perm: torch.Tensor | None,
        q_invperm: torch.Tensor,
        q_scale: torch.Tensor,
        q_scale_max: torch.Tensor,
        q_groups: torch.Tensor,
    ) -> None:
        expect_present(q_weight=q_weight, q_scale=q_scale)
        exl2.check_weights(q_weight, q_scale)
        words, groups = q_weight.shape[0], q_scale.shape[0]
        tables = exl2_tables.make_tables(words, groups, q_perm, q_invperm, q_scale_max, q_groups)
        expect_size("K with its padding", len(tables.sources), Limit.DEPTH)
        self.k, self.n, self.scale_dtype = len(q_invperm), q_weight.shape[1], q_scale_max.dtype
        self.q_weight, self.q_scale = q_weight.detach(), q_scale.detach()
        self.chunks, self.sources = tables.chunks.to(self.device), tables.sources.to(self.device)
        self.bits, self.group_size = tables.bits, tables.group_size
        self.shared_weights = tables.shared_weights

    @property
    def device(self) -> torch.device:
        return self.q_weight.device

    def matmul(self, x: torch.Tensor, out: torch.Tensor) -> None:
        expect_width(x, self.k)
        expect_scales_for(x, "q_scale_max", self.scale_dtype)
        tensors = self.q_weight, self.q_scale, self.chunks, self.sources
        _ops.exl2_gemm(x, *tensors, self.bits, self.group_size, self.shared_weights, out)

    def problem(self, m: int, dtype: torch.dtype) -> Problem:
        shape = m, len(self.sources), self.n, self.group_size
        return Problem(
            self.device, *shape, dtype, torch.float16, "exl2", self.bits, shared_weights=self.shared_weights
        )


Matrix = GptqMatrix | Exl2Matrix
