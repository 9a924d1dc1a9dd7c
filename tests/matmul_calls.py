"""Each public matmul of one matrix as a Call, on a Layer of kinds.py."""

import math

import torch

import awq_ext
import awq_v2_ext
import exl_ext
import exlv2_ext
import kinds
import packers
from calls import NAN, ROUNDING, TINY, Call, Grouped, assert_rounded_once, exp_roundings
from kernels_py._ops.matmul import awq_gemm
from kernels_py._ops.tiled import tiled_dequantize, tiled_gemm, tiled_grouped_gemm
from kernels_py.compat import aphrodite
from support import BF16, ERROR_LIMITS, FP16, UNIT_ROUNDOFF, Layer, assert_same, relative_error


class Matmul(Call):
    """awq_ext.gemm_forward_cuda. Subclasses are the other functions."""

    function = staticmethod(awq_ext.gemm_forward_cuda)
    holds_the_promised_error = True
    beyond_the_oracle = "group_size", "g_idx"

    def __init__(self, layer, m, dtype=FP16):
        self.layer = layer
        x = layer.small_integers(m, dtype) if layer.exact else layer.normal(m, dtype)
        self.arguments = {"x": x, **self.after(x)}

    def after(self, x):
        return self.layer.packed._asdict() | {"split_k_iters": 8}

    def problem(self):
        return self.layer.problem(max(len(self["x"]), 1), self["x"].dtype)

    def check(self, results, x, **_):
        [y], dense = results, self.layer.dense
        exact = x.double() @ dense
        if self.layer.exact:
            return assert_same(y, exact.to(x.dtype))
        assert (y.shape, y.dtype) == (exact.shape, x.dtype)
        # Each weight is rounded at most once, each fp32 addition may truncate, and the sum is rounded once.
        unit = UNIT_ROUNDOFF[x.dtype]
        before_rounding = (unit + self.layer.k * 2.0**-23) * (x.double().abs() @ dense.abs())
        bound = before_rounding + unit * (exact.abs() + before_rounding) + 2.0**-25
        assert ((y - exact).abs() <= bound).all()
        if y.numel() >= 4096 and self.holds_the_promised_error:
            assert relative_error(y, exact) <= ERROR_LIMITS[x.dtype]


def assert_gated(got, accumulators, gate):
    """From exact accumulators."""
    x, factors = accumulators[..., 0::2], accumulators[..., 1::2]
    exponent = x if gate == "silu" else 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    exact = x * exponent.sigmoid() * factors
    # Five roundings make GELU's exponent. The exponential counts by its share of the sum. Then come the
    # sum, a fast division and a product.
    in_exponential = exp_roundings(exponent) + 5 * exponent.abs() * (gate != "silu")
    roundings = in_exponential * (-exponent).sigmoid() + 1 + 4 + 1
    underflow = torch.where(exponent < math.log(TINY), exact.abs(), 0)
    assert_rounded_once(got, exact, roundings * ROUNDING * exact.abs() + underflow)


class Fused(Matmul):
    """The op itself, with a bias and a residual."""

    function, optional = staticmethod(awq_gemm), ("bias", "residual")

    def after(self, x):
        bias, residual = (torch.randint(-8, 9, (*rows, self.layer.n)).to(x) for rows in ([], [len(x)]))
        return self.layer.packed._asdict() | {"bias": bias, "residual": residual}

    def check(self, results, x, bias, residual, **_):
        exact, magnitude = x.double() @ self.layer.dense, x.double().abs() @ self.layer.dense.abs() + 16
        share = 0 if self.layer.exact else UNIT_ROUNDOFF[x.dtype] + (self.layer.k + 2) * 2 * ROUNDING
        assert_rounded_once(results[0], exact + bias + residual, share * magnitude)


class Gemv(Matmul):
    function = staticmethod(awq_ext.gemv_forward_cuda)

    def after(self, x):
        return self.layer.packed._asdict() | {"group_size": self.layer.group_size}


class Gemmv2(Gemv):
    function = staticmethod(awq_ext.gemmv2_forward_cuda)

    def after(self, x):
        return super().after(x) | {"split_k_iters": 8}


class Decode(Matmul):
    function = staticmethod(awq_v2_ext.gemv_forward_cuda_decode)

    def after(self, x):
        layer = self.layer
        return layer.packed._asdict() | {
            "m": len(x),
            "n": layer.n,
            "k": layer.k,
            "group_size": layer.group_size,
        }


class Prefill(Matmul):
    function = staticmethod(awq_v2_ext.gemm_forward_cuda_prefill)

    def after(self, x):
        return self.layer.packed._asdict()


class ThroughHandle(Matmul):
    """The arguments are x, those of `make_handle`, and then the rest of the matmul's."""

    written = ("out",)
    on_any_device = ("g_idx", "q_perm", "q_invperm", "q_scale_max", "q_groups", "q_group_map")

    def after(self, x):
        self.sources = self.handle_arguments()
        self.read_once = self.sources.keys() - dict(self.layer.live)
        return self.sources | self.rest(x.new_full((len(x), self.layer.n), NAN))

    def positional(self, arguments):
        x, *rest = (value for name, value in arguments.items() if name not in self.sources)
        return x, self.make_handle(*(arguments[name] for name in self.sources)), *rest

    def g_idx(self):
        return None if self.layer.g_idx.is_meta else self.layer.g_idx


class Q4(ThroughHandle):
    function, make_handle = staticmethod(exl_ext.q4_matmul), staticmethod(exl_ext.make_q4)

    def handle_arguments(self):
        packed = self.layer.packed
        return packed._asdict() | {"g_idx": self.g_idx(), "device": packed.qweight.get_device()}

    def rest(self, out):
        return {"out": out}


class QMatrix(ThroughHandle):
    function, make_handle = staticmethod(exlv2_ext.gemm_half_q_half), staticmethod(exlv2_ext.make_q_matrix)

    def handle_arguments(self):
        given = self.layer.packed._asdict()
        if self.layer.layout == "gptq":
            given["g_idx"] = self.g_idx()
        names = next(iter(given)), *packers.Exl2Tensors._fields[1:], "qzeros", "scales", "g_idx", "temp_dq"
        return dict.fromkeys(names) | given

    def rest(self, out):
        return {"out": out, "force_cuda": False}


class Aphrodite(ThroughHandle):
    function, make_handle = staticmethod(aphrodite.exl2_gemm), staticmethod(aphrodite.make_q_matrix)
    written = ()

    def handle_arguments(self):
        layer = self.layer
        return layer.packed._asdict() | {"q_group_map": packers.exl2_group_map(layer.groups, layer.device)}

    def rest(self, out):
        return {}


class Tiled(Matmul):
    function = staticmethod(tiled_gemm)
    beyond_the_oracle = "number", "k", "group_size"

    def after(self, x):
        return self.layer.packed._asdict() | self.layer.sizes()

    def positional(self, arguments):
        return *arguments.values(), None


CALL_OF_KIND = {
    kinds.Tiled: Tiled,
    Layer: Matmul,
    kinds.Gemv: Gemv,
    kinds.Gemmv2: Gemmv2,
    kinds.Decode: Decode,
    kinds.Prefill: Prefill,
    kinds.Gptq: Q4,
    kinds.GptqV2: QMatrix,
    kinds.Exl2: QMatrix,
    kinds.Aphrodite: Aphrodite,
}


def matmul_with(layer, m, dtype=FP16):
    """Through the function that the layer's kind stands for."""
    nearest = next(kind for kind in type(layer).__mro__ if kind in CALL_OF_KIND)
    return CALL_OF_KIND[nearest](layer, m, dtype)


class Dequantize(Call):
    function = staticmethod(awq_ext.dequantize_weights_cuda)
    beyond_the_oracle = ("qweight",)

    def __init__(self, experts):
        """Takes a calls.Experts, or a Layer."""
        self.dense = experts.dense
        ignored = {"split_k_iters": 0, "thx": 0, "thy": 0, "dbg": False}
        self.arguments = experts.packed._asdict() | ignored

    def check(self, results, scales, **_):
        dense = self.dense.squeeze(0) if self.dense.dim() == 3 else self.dense
        assert_same(results, [dense.to(scales.dtype)])


class TiledDequantize(Call):
    function = staticmethod(tiled_dequantize)
    beyond_the_oracle = Tiled.beyond_the_oracle

    def __init__(self, layer, dtype):
        self.dense = layer.dense
        self.arguments = layer.packed._asdict() | layer.sizes() | {"is_bfloat16": dtype == BF16}

    def check(self, results, is_bfloat16, **_):
        assert_same(results, [self.dense.float().to(BF16 if is_bfloat16 else FP16)])


class TiledExperts:
    """As calls.Experts, of a kind in kinds.TILED."""

    def __init__(self, kind, count, *arguments, **options):
        layers = [kind(*arguments, **options) for _ in range(count)]
        self.first, self.count = layers[0], count
        self.k, self.n, self.device, self.exact = (
            getattr(self.first, name) for name in ("k", "n", "device", "exact")
        )
        self.dense = torch.stack([layer.dense for layer in layers])
        self.packed = kinds.TiledTensors(
            *map(torch.stack, zip(*(layer.packed for layer in layers), strict=True))
        )

    def problem(self, slots, dtype):
        return self.first.problem(slots, dtype)._replace(experts=self.count)


class TiledGrouped(Grouped):
    function = staticmethod(tiled_grouped_gemm)
    beyond_the_oracle = Tiled.beyond_the_oracle

    def __init__(self, experts, *arguments, **options):
        super().__init__(experts, *arguments, **options)
        *weights_and_slots, _ = self.arguments.items()  # the op has no split_k_iters
        self.arguments = dict(weights_and_slots[:4]) | experts.first.sizes() | dict(weights_and_slots[4:])
