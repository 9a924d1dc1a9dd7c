"""Other projects' 4-bit matmuls, on the benchmark's weights."""

import copy
import functools
import importlib.util
import json
import os
from typing import Any, NamedTuple

import torch

from kernels_py._tools.bench.contenders import Contender, Layer, Prepared
from kernels_py._tools.harness.samples import Matmul

COLUMN_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
MARLIN_VARIABLE = "AWQ_KERNELS_BENCH_MARLIN"
MACHETE_VARIABLE = "AWQ_KERNELS_BENCH_MACHETE"
UINT4 = 4 << 8 | 1 << 50  # gptqmodel's id for unsigned 4-bit codes without a bias
MARLIN_LOCKS = 1024  # at least one for each SM


class Peer(NamedTuple):
    contender: Contender
    package: str = "torch"
    library_variable: str | None = None  # of the environment, naming a shared library of torch ops

    def why_missing(self) -> str | None:
        if self.library_variable and not os.environ.get(self.library_variable):
            return f"{self.library_variable} does not name its library"
        return None if importlib.util.find_spec(self.package) else f"there is no module {self.package}"


def _torch_int4(layer: Layer) -> Prepared:
    codes = layer.codes.T.contiguous()
    weight = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales = layer.scales.float()
    groups = torch.stack([scales, (8 - layer.zeros.float()) * scales], -1).bfloat16()
    size = layer.group_size
    return Prepared([weight, groups], lambda w, g: lambda x: torch._weight_int4pack_mm(x, w, size, g))


def _humming(layer: Layer, **settings: bool) -> Prepared:
    from humming.layer import HummingLayer

    config = {"quant_method": "awq", "bits": 4, "group_size": layer.group_size, "zero_point": True}
    module = HummingLayer(
        shape_n=layer.n, shape_k=layer.k, weight_config=config, torch_dtype=torch.half
    ).cuda()
    stored = zip(["qweight", "scales", "qzeros"], layer.packed, strict=True)
    module.load_from_tensors({name: tensor.clone() for name, tensor in stored})
    return _prepared_humming(module, layer, settings)


def _humming_with_fp8(layer: Layer, **settings: bool) -> Prepared:
    """The layer's codes and scales without its zero points, which spares it some work."""
    from humming.layer import HummingLayer

    weights, inputs = {"dtype": "int4", "group_size": layer.group_size}, {"dtype": "float8e4m3"}
    module = HummingLayer(layer.n, layer.k, weights, inputs, torch_dtype=torch.bfloat16).cuda()
    scales = layer.scales.bfloat16()
    module.load_from_tensors({"weight": _pack_rows(layer.codes.T), "weight_scale": scales.T.contiguous()})
    dense = layer.expand(layer.codes, torch.full_like(layer.zeros, 8), scales)
    # The call's own settings reach the kernel that quantizes x.
    return _prepared_humming(module, layer, settings, **settings)._replace(dense=dense)


def _prepared_humming(module: Any, layer: Layer, settings: dict[str, bool], **of_the_call: bool) -> Prepared:
    from humming.tune import get_heuristics_config

    module.transform()
    # Its own default choices, less the ranges of M that are not timed: it would compile them all.
    choices = [
        [low, high, choice | settings]
        for low, high, choice in get_heuristics_config(module.humming_config)
        if any(low < m <= high for m in layer.rows)
    ]
    tuning = json.dumps(choices)
    names = [name for name, _ in module.named_parameters()]

    def bind(*weights: torch.Tensor) -> Matmul:
        twin = copy.copy(module)
        twin._parameters = dict(zip(names, weights, strict=True))
        return functools.partial(twin, tuning_config=tuning, **of_the_call)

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


def _pack_rows(nibbles: torch.Tensor) -> torch.Tensor:
    """Eight to an int32, lowest first."""
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def _marlin(layer: Layer) -> Prepared:
    torch.ops.load_library(os.environ[MARLIN_VARIABLE])
    ops, k, n = torch.ops.gptqmodel_marlin_fp16, layer.k, layer.n
    weight = ops.awq_marlin_repack(layer.packed[0], k, n, 4)
    # It reads each run of 64 columns as a transposed 8 x 8 block.
    scales, zeros = (values.view(-1, 8, 8).mT for values in (layer.scales, layer.zeros))
    qzeros = _pack_rows(zeros[..., COLUMN_OF_NIBBLE].reshape(-1, n))
    locks = torch.zeros(MARLIN_LOCKS, dtype=torch.int32, device=layer.device)

    def bind(w: torch.Tensor, s: torch.Tensor, z: torch.Tensor) -> Matmul:
        return lambda x: ops.gptq_marlin_gemm_fp16(
            x, None, w, None, s, None, z, None, None, locks, UINT4, len(x), n, k, use_fp32_reduce=True
        )

    return Prepared([weight, scales.reshape(-1, n), qzeros], bind)


def _machete(layer: Layer) -> Prepared:
    torch.ops.load_library(os.environ[MACHETE_VARIABLE])
    ops, half, size = torch.ops.gptqmodel_machete, torch.float16, layer.group_size
    # It takes [K / 8, N] stored column by column, and computes code * scale + offset.
    weight = ops.machete_prepack_B(_pack_rows(layer.codes.T).T, half, UINT4, half)
    offsets = (-layer.zeros.float() * layer.scales).half()

    def bind(w: torch.Tensor, s: torch.Tensor, z: torch.Tensor, schedule: str | None = None) -> Matmul:
        return lambda x: ops.machete_mm(x, w, UINT4, None, s, z, size, None, None, schedule)

    names = ops.machete_supported_schedules(half, UINT4, half, half)
    schedules = [(name, functools.partial(bind, schedule=name)) for name in names]
    return Prepared([weight, layer.scales, offsets], bind, schedules=schedules)


PEERS = {
    "humming": Peer(Contender(_humming), "humming"),
    "humming_pdl": Peer(Contender(functools.partial(_humming, use_pdl=True)), "humming"),
    "marlin": Peer(Contender(_marlin), library_variable=MARLIN_VARIABLE),
    "machete": Peer(Contender(_machete), library_variable=MACHETE_VARIABLE),
    "gemlite": Peer(Contender(_gemlite), "gemlite"),
    "torch_int4": Peer(Contender(_torch_int4, torch.bfloat16, most_rows=256)),
}
FP8_PEERS = {
    name: Peer(Contender(prepare, torch.bfloat16, has_fp8_activations=True), "humming")
    for name, prepare in {
        "humming_fp8": functools.partial(_humming_with_fp8),
        "humming_fp8_pdl": functools.partial(_humming_with_fp8, use_pdl=True),
    }.items()
}
ALL_PEERS = PEERS | FP8_PEERS
