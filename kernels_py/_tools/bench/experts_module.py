"""The module that `load_model` makes of an AWQ checkpoint's experts, from weights that need no file."""

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from kernels_py._checkpoints.layer import Features, StoredLayer
from kernels_py._checkpoints.rules import Rule
from kernels_py._formats.common import Packed
from kernels_py._formats.weights import Weights, take_columns
from kernels_py._hf.modules.experts import PackedExperts
from kernels_py._hf.survey.stacking import ROLE_NAMES
from kernels_py._tools.harness.moe import Experts


def experts_module(first: Experts, second: Experts, dtype: torch.dtype) -> PackedExperts:
    """`first` has each expert's gate, and then its factors."""
    (inner, hidden), projections = second.dense.shape, dict[str, Weights]()
    for expert in range(first.count):
        both = _matrix(first, expert)
        parts = take_columns(both, 0, inner), take_columns(both, inner, inner), _matrix(second, expert)
        projections |= {f"{expert}.{role}": part for role, part in zip(ROLE_NAMES, parts, strict=True)}
    layers = [
        StoredLayer(name, "awq", Features(each.k, each.n, False), each.group_size, {}, Rule(each.group_size))
        for name, each in projections.items()
    ]
    with torch.device("meta"):
        shape = {"hidden_size": hidden, "intermediate_size": inner, "num_local_experts": first.count}
        original = MixtralExperts(MixtralConfig.from_dict(shape))
    module = PackedExperts(layers, original, dtype, None).to(first.dense.device)
    module.hold({codec: projections[codec.stored.name] for codec in module.codecs.values()})
    return module.eval()


def _matrix(experts: Experts, expert: int) -> Weights:
    (k, n), packed = experts.dense.shape, Packed(*(tensor[expert] for tensor in experts.tensors))
    return Weights("gemm", k, n, k // len(packed.scales), packed._asdict())
