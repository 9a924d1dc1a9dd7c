"""The matmuls that the benchmark times: ours, dense cuBLAS, and the 4-bit peers that are installed."""

import copy
import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import awq_ext
from kernels_py._awq_gemm import pack


class Layer:
    """Random 4-bit weights on the current GPU, and the numbers of rows that will be timed on them."""

    def __init__(self, k: int, n: int, group_size: int, rows: Sequence[int]) -> None:
        self.k, self.n, self.group_size, self.rows = k, n, group_size, rows
        self.codes = torch.randint(16, (k, n), dtype=torch.uint8, device="cuda")
        self.zeros = torch.randint(16, (k // group_size, n), dtype=torch.uint8, device="cuda")
        self.scales = torch.empty_like(self.zeros, dtype=torch.float16).uniform_(0.002, 0.006)
        self.packed = pack(self.codes, self.scales, self.zeros)
        centred = self.codes.view(-1, group_size, n).float().sub_(self.zeros[:, None])
        self.dense = centred.mul_(self.scales[:, None]).view(k, n)


class Prepared(NamedTuple):
    """A contender's own form of the weights, and its matmul on x and any copy of them."""

    weights: Sequence[torch.Tensor]
    bind: Callable[..., Callable[[torch.Tensor], torch.Tensor]]


class Contender(NamedTuple):
    prepare: Callable[[Layer], Prepared]
    dtype: torch.dtype = torch.float16
    package: str = "torch"
    most_rows: float = float("inf")

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _ours(layer: Layer, scale_dtype: torch.dtype = torch.float16) -> Prepared:
    weights = layer.packed._replace(scales=layer.scales.to(scale_dtype))
    return Prepared(weights, lambda q, s, z: lambda x: awq_ext.gemm_forward_cuda(x, q, s, z, 8))


def _cublas(layer: Layer) -> Prepared:
    return Prepared([layer.dense.T.half().contiguous()], lambda w: lambda x: torch.nn.functional.linear(x, w))


def _torch_int4(layer: Layer) -> Prepared:
    codes = layer.codes.T.contiguous()
    weight = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales = layer.scales.float()
    groups = torch.stack([scales, (8 - layer.zeros.float()) * scales], -1).bfloat16()
    size = layer.group_size
    return Prepared([weight, groups], lambda w, g: lambda x: torch._weight_int4pack_mm(x, w, size, g))


def _humming(layer: Layer) -> Prepared:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    config = {"quant_method": "awq", "bits": 4, "group_size": layer.group_size, "zero_point": True}
    module = HummingLayer(
        shape_n=layer.n, shape_k=layer.k, weight_config=config, torch_dtype=torch.half
    ).cuda()
    module.load_from_tensors({name: tensor.clone() for name, tensor in layer.packed._asdict().items()})
    module.transform()
    # Its own default choices, less the ranges of M that are not timed: it would compile them all.
    choices = get_heuristics_config(module.humming_config)
    tuning = json.dumps([choice for choice in choices if any(choice[0] < m <= choice[1] for m in layer.rows)])
    names = ["weight", "weight_scale", "zero_point"]

    def bind(*weights: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        twin = copy.copy(module)
        twin._parameters = dict(zip(names, weights, strict=True))
        return functools.partial(twin, tuning_config=tuning)

    return Prepared([getattr(module, name).data for name in names], bind)


def _gemlite(layer: Layer) -> Prepared:
    import gemlite

    module = gemlite.GemLiteLinear(
        4, layer.group_size, layer.k, layer.n, gemlite.DType.FP16, gemlite.DType.FP16
    )
    module.pack(layer.codes.T.contiguous(), layer.scales.T.contiguous(), layer.zeros.T.half().contiguous())
    meta, kinds = module.get_meta_args(), gemlite.core.GEMLITE_MATMUL_TYPES_MAPPING

    def matmul(weights: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        # The kernels that its shipped tuning covers at each M; any other starts its autotuner.
        kind = "GEMV_REVSPLITK" if len(x) == 1 else "GEMM_SPLITK" if len(x) <= 64 else "GEMM"
        y: torch.Tensor = gemlite.forward_functional(x, None, weights, meta, kinds[kind])
        return y

    return Prepared([t.data for t in module.get_tensor_args()], lambda *w: functools.partial(matmul, list(w)))


OURS = {
    "ours fp16": Contender(_ours),
    "ours bf16": Contender(_ours, torch.bfloat16),
    "ours bf16, bf16 scales": Contender(functools.partial(_ours, scale_dtype=torch.bfloat16), torch.bfloat16),
}
BASELINE = {"fp16 cuBLAS": Contender(_cublas)}
PEERS = {
    "humming": Contender(_humming, package="humming"),
    "gemlite": Contender(_gemlite, package="gemlite"),
    "torch_int4": Contender(_torch_int4, torch.bfloat16, most_rows=256),
}
