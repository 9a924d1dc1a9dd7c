"""Random layers in the formats beyond packed 4-bit integers, written without kernels_py."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from checkpoints import gptq
from number_types import FP8, Matrix, random_matrix


class Kind(NamedTuple):
    config: dict
    random_layer: Callable  # (name, K, N, an order of the rows) -> its tensors, and W in float64


def stream(codes, bits):
    """Along the last axis, lowest bit first."""
    flat = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    words = torch.nn.functional.pad(flat, (0, -flat.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return (words << torch.arange(32)).sum(-1).int()


def integers(bits, k, n, group_size, order=None, is_symmetric=False):
    size, middle = group_size or k, 2 ** (bits - 1)
    codes, zeros = torch.randint(2**bits, (k, n)), torch.randint(middle - 1, middle + 1, (-(-k // size), n))
    zeros[0, ::9], zeros[-1, 1::7] = 0, 2**bits - 1  # where the formats differ most
    zeros = zeros.fill_(middle) if is_symmetric else zeros
    scales, g_idx = (
        (torch.rand(zeros.shape) + 0.5) / (middle * k**0.5),
        (torch.arange(k) if order is None else order) // size,
    )
    return codes, scales, zeros, g_idx


def gptq_layer(bits, less, has_order, name, k, n, order):
    codes, scales, zeros, g_idx = integers(bits, k, n, 32, order if has_order else None)
    tensors = {
        "qweight": stream(codes.T, bits).T,
        "qzeros": stream(zeros - less, bits),
        "scales": scales.half(),
    }
    return tensors | {"g_idx": g_idx.int()}, (codes - zeros[g_idx]) * scales.half().double()[g_idx]


def compressed_integers(bits, group_size, is_packed, name, k, n, order):
    """Its scales have more bits than the kernels keep."""
    codes, scales, zeros, g_idx = integers(bits, k, n, group_size)
    tensors = {
        "weight_packed": stream(codes.T, bits),
        "weight_zero_point": stream(zeros, bits).T,
        "weight_shape": torch.tensor([n, k]),
    }
    if not is_packed:
        tensors = {
            key: (t.T - 2 ** (bits - 1)).char()
            for key, t in (("weight", codes), ("weight_zero_point", zeros))
        }
    return tensors | {"weight_scale": scales.T}, (codes - zeros[g_idx]) * scales.double()[g_idx]


def fp8_layer(scale_name, block, name, k, n, order):
    """`block` is the outputs and inputs that share a scale, or None for all."""
    columns, rows = block[0] or n, block[1] or k
    scales = (torch.rand(-(-n // columns), -(-k // rows)) + 0.5) / (100 * k**0.5)
    matrix = Matrix(random_matrix("fp8", k, n, k).codes, scales.repeat_interleave(columns, 0)[:n].T)
    stored = {scale_name: scales.squeeze() if block[0] is None else scales, "input_scale": torch.rand(())}
    return {"weight": matrix.codes.T.view(FP8)} | stored, matrix.dense("fp8", rows)


def nibble_pairs(codes):
    return codes.T[:, 0::2] | codes.T[:, 1::2] << 4


def mxfp4_layer(name, k, n, order):
    matrix = random_matrix("mxfp4", k, n, 32)
    return {"weight_packed": nibble_pairs(matrix.codes), "weight_scale": matrix.scales.T}, matrix.dense(
        "mxfp4", 32
    )


def nvfp4_layer(divides, name, k, n, order):
    """Each layer has a global scale of its own."""
    scale = (torch.rand(1) + 0.5) / (600 * k**0.5)
    matrix = random_matrix("nvfp4", k, n, 16)._replace(global_scales=scale)
    codes, scales = nibble_pairs(matrix.codes), {"weight_scale": matrix.scales.T.view(FP8)}
    own = (
        {"weight_packed": codes, "weight_global_scale": 1 / scale}
        if divides
        else {"weight": codes, "weight_scale_2": scale[0]}
    )
    return own | scales, matrix.dense("nvfp4", 16)


ACTIVATIONS = {"float-quantized": {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}}


def config_group(stored_as, kind, bits, strategy, **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": kind == "float"} | more
    return {
        "format": stored_as,
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": ACTIVATIONS.get(stored_as),
    }


def compressed(*groups):
    config_groups = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": config_groups}


GROUPS = {
    "int8": (
        config_group("pack-quantized", "int", 8, "group", group_size=32),
        partial(compressed_integers, 8, 32, True),
    ),
    "int3": (
        config_group("pack-quantized", "int", 3, "group", group_size=64),
        partial(compressed_integers, 3, 64, True),
    ),
    "int4": (
        config_group("pack-quantized", "int", 4, "group", group_size=32),
        partial(compressed_integers, 4, 32, True),
    ),
    "w8a8": (
        config_group("int-quantized", "int", 8, "channel"),
        partial(compressed_integers, 8, None, False),
    ),
    "w4a8": (
        config_group("int-quantized", "int", 4, "group", group_size=64),
        partial(compressed_integers, 4, 64, False),
    ),
    "fp8": (
        config_group("float-quantized", "float", 8, "channel"),
        partial(fp8_layer, "weight_scale", (1, None)),
    ),
    "mxfp4": (config_group("mxfp4-pack-quantized", "float", 4, "group", group_size=32), mxfp4_layer),
    "nvfp4": (
        config_group("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16),
        partial(nvfp4_layer, True),
    ),
}
MIX = {
    "q_proj": "fp8",
    "k_proj": "int4",
    "v_proj": "nvfp4",
    "o_proj": "int3",
    "gate_proj": "mxfp4",
    "up_proj": "mxfp4",
    "down_proj": "int8",
}
FP8_BY_TENSOR = partial(fp8_layer, "weight_scale", (None, None))


def mixed_layer(name, *arguments):
    return GROUPS[MIX[name.rpartition(".")[2]]][1](name, *arguments)


def modelopt_mixed_layer(name, *arguments):
    return (FP8_BY_TENSOR if "attn" in name else partial(nvfp4_layer, False))(name, *arguments)


ALGORITHMS = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4"},
}
KINDS = {
    **{f"gptq-{bits}": Kind(gptq(bits=bits), partial(gptq_layer, bits, 1, False)) for bits in (8, 3, 2)},
    "gptq_v2-3": Kind(gptq(bits=3, checkpoint_format="gptq_v2"), partial(gptq_layer, 3, 0, False)),
    "act_order-8": Kind(gptq(bits=8, desc_act=True), partial(gptq_layer, 8, 1, True)),
    **{name: Kind(compressed(group), layer) for name, (group, layer) in GROUPS.items() if name != "int4"},
    "mixed": Kind(
        compressed(*(GROUPS[kind][0] | {"targets": [f"re:.*{name}"]} for name, kind in MIX.items())),
        mixed_layer,
    ),
    "fp8-tensor": Kind({"quant_method": "fp8", "activation_scheme": "static"}, FP8_BY_TENSOR),
    "fp8-block": Kind(
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(fp8_layer, "weight_scale_inv", (128, 128)),
    ),
    "modelopt-fp8": Kind({"quant_method": "modelopt", "quant_algo": "FP8"}, FP8_BY_TENSOR),
    "modelopt-mixed": Kind(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": ALGORITHMS},
        modelopt_mixed_layer,
    ),
}


def fp8_without_inputs(block, *arguments):
    tensors, weights = fp8_layer("weight_scale", block, *arguments)
    return {key: tensor for key, tensor in tensors.items() if key != "input_scale"}, weights


def weight_only(group, layer):
    """As llm-compressor writes its config, which vLLM insists on."""
    config = compressed(group | {"input_activations": None})
    return Kind(config | {"format": group["format"], "ignore": ["lm_head"]}, layer)


def fp8_by(strategy, block, **more):
    group = config_group("float-quantized", "float", 8, strategy, **more)
    return weight_only(group, partial(fp8_without_inputs, block))


WEIGHT_ONLY_KINDS = {
    **{name: KINDS[name] for name in ("gptq-8", "gptq-3", "gptq-2", "gptq_v2-3", "act_order-8")},
    **{name: weight_only(*GROUPS[name]) for name in ("int8", "int3", "mxfp4", "nvfp4")},
    "fp8-by-channel": fp8_by("channel", (1, None)),
    "fp8-by-tensor": fp8_by("tensor", (None, None)),
}
FP8_BY_BLOCKS = fp8_by("block", (128, 128), block_structure=[128, 128])


def nvfp4_with_input_scale(*arguments):
    tensors, weights = nvfp4_layer(True, *arguments)
    return tensors | {"input_global_scale": torch.rand(1)}, weights


NVFP4 = GROUPS["nvfp4"][0]
NVFP4_WITH_INPUT_SCALES = Kind(
    WEIGHT_ONLY_KINDS["nvfp4"].config
    | {"config_groups": {"group_0": NVFP4 | {"input_activations": NVFP4["weights"] | {"dynamic": "local"}}}},
    nvfp4_with_input_scale,
)
