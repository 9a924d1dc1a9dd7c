"""The matmuls that the benchmark times: ours, dense cuBLAS, and the 4-bit peers that are installed."""

import copy
import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kernels_py._arguments import FLOAT_DTYPES
from kernels_py._bench.samples import SAMPLES, Gemm, Matmul, Sample, Weights


class Layer(Weights):
    """Random 4-bit weights on the current GPU, and the numbers of rows that will be timed on them."""

    def __init__(self, k: int, n: int, group_size: int, rows: Sequence[int]) -> None:
        super().__init__(k, n, group_size, torch.device("cuda", torch.cuda.current_device()))
        self.rows, self.packed = rows, Gemm(self).tensors


class Prepared(NamedTuple):
    """A contender's own form of the weights, and its matmul on x and any copy of them."""

    weights: Sequence[torch.Tensor]
    bind: Callable[..., Matmul]
    dense: torch.Tensor | None = None  # if the weights are not the layer's


class Contender(NamedTuple):
    prepare: Callable[[Layer], Prepared]
    dtype: torch.dtype = torch.float16
    package: str = "torch"
    most_rows: float = float("inf")

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _ours(kind: type[Sample], scale_dtype: torch.dtype, layer: Layer) -> Prepared:
    sample = kind(layer, scale_dtype)
    return Prepared(sample.tensors, sample.bind_as_a_client, sample.dense)


def label(layout: str, dtype: torch.dtype) -> str:
    return f"{layout} {'fp16' if dtype == torch.float16 else 'bf16'}"


def ours(layout: str, dtype: torch.dtype) -> dict[str, Contender]:
    """The GEMM layout runs in every pair of dtypes, and the others in `dtype` with fp16 scales."""
    prepare = functools.partial(_ours, SAMPLES[layout], torch.float16)
    if layout != "gemm":
        return {label(layout, dtype): Contender(prepare, dtype)}
    all_bf16 = Contender(functools.partial(_ours, Gemm, torch.bfloat16), torch.bfloat16)
    mixed = {label(layout, each): Contender(prepare, each) for each in FLOAT_DTYPES}
    return mixed | {"gemm bf16, bf16 scales": all_bf16}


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
    stored = zip(["qweight", "scales", "qzeros"], layer.packed, strict=True)
    module.load_from_tensors({name: tensor.clone() for name, tensor in stored})
    module.transform()
    # Its own default choices, less the ranges of M that are not timed: it would compile them all.
    choices = get_heuristics_config(module.humming_config)
    tuning = json.dumps([choice for choice in choices if any(choice[0] < m <= choice[1] for m in layer.rows)])
    names = ["weight", "weight_scale", "zero_point"]

    def bind(*weights: torch.Tensor) -> Matmul:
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


BASELINE = {"fp16 cuBLAS": Contender(_cublas)}
PEERS = {
    "humming": Contender(_humming, package="humming"),
    "gemlite": Contender(_gemlite, package="gemlite"),
    "torch_int4": Contender(_torch_int4, torch.bfloat16, most_rows=256),
}
