"""One packed layer of a checkpoint, checked from the headers alone."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32, name_of
from kernels_py._checkpoints.formats import FORMATS, Spec, specs_of
from kernels_py._checkpoints.rules import Rule
from kernels_py._checkpoints.scheme import Scheme
from kernels_py._checkpoints.shards import Entry, Shards
from kernels_py._formats.weights import Weights


class Features(NamedTuple):
    k: int
    n: int
    has_bias: bool


class StoredLayer(NamedTuple):
    name: str  # in the checkpoint
    format: str
    features: Features
    group_size: int
    entries: dict[str, Entry]  # by the last part of their keys
    rule: Rule

    @property
    def layout(self) -> str:
        return FORMATS[self.format].layout

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def keys(self) -> list[str]:
        return [f"{self.name}.{name}" for name in self.entries]

    def fetch(self, shards: Shards) -> dict[str, Tensor]:
        return {name: shards.read(f"{self.name}.{name}") for name in self.entries}

    def read(self, tensors: Mapping[str, Tensor]) -> Weights:
        """From what `fetch` gives."""
        k, n, has_bias = self.features
        used = dict(tensors)
        with blaming(self.name):
            # AutoGPTQ writes a bias of zeros for a layer that has none.
            if not has_bias and "bias" in used and used.pop("bias").any():
                raise ValueError("it has a bias, but the config gives it none")
            if self.rule.is_symmetric:
                if (qzeros := FORMATS[self.format].symmetric_zeros(used["qzeros"])) is None:
                    raise ValueError(
                        "the config calls it symmetric, but its zero points are not. Readers differ on which "
                        "to believe; if the zero points are right, correct the config's sym or zero_point"
                    )
                used["qzeros"] = qzeros
            return FORMATS[self.format].read(Weights(self.layout, k, n, self.group_size, used))


@contextlib.contextmanager
def blaming(layer: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{layer}: {error}") from error


def describe_layer(
    name: str,
    features: Features,
    scheme: Scheme,
    entries: Mapping[str, Entry],
    *,
    path: str,
    classes: Collection[str],
    is_padded: bool = False,
) -> StoredLayer:
    """`entries` are all that the checkpoint has under `name`.

    A config may also select the layer by its `path` in the model, or by the names of its `classes`. One that
    `is_padded` will only be dequantized, and may have any number of outputs that its format can store.
    """
    k, n, has_bias = features
    with blaming(name):
        if (rule := scheme.rules.find([name, path], classes)) is None:
            raise ValueError("it is packed, but the quantization config leaves it out")
        group_size = k if rule.group_size == -1 else min(rule.group_size, k)
        format_ = FORMATS[scheme.format]
        specs = (
            format_.unaligned_specs(k, n, group_size)
            if is_padded
            else specs_of(scheme.format, k, n, group_size)
        )
        specs = specs | {"bias": Spec(FLOAT_DTYPES_AND_FP32, (n,), True)}
        needed = {key for key, spec in specs.items() if not spec.is_optional}
        conditions = {"bias": has_bias, format_.order: rule.needs_order}
        conditions["weight_zero_point"] = rule.stores_zeros
        needed |= {key for key, is_needed in conditions.items() if is_needed and key in specs}
        if not rule.stores_zeros:
            del specs["weight_zero_point"]
        if missing := sorted(needed - entries.keys()):
            raise ValueError(f"the config calls for {' and '.join(missing)}, which the checkpoint lacks")
        for key, entry in entries.items():
            if key not in specs:
                raise ValueError(f"it has a tensor {key}, which the config's {scheme.format} format lacks")
            _expect(
                key, entry, specs[key], f"{scheme.format} with K = {k}, N = {n} and groups of {group_size}"
            )
    return StoredLayer(name, scheme.format, features, group_size, dict(entries), rule)


def _expect(key: str, entry: Entry, spec: Spec, claim: str) -> None:
    has_shape = len(entry.shape) == len(spec.shape) and all(
        wanted in (None, size) for wanted, size in zip(spec.shape, entry.shape, strict=True)
    )
    if not has_shape or entry.dtype not in spec.dtypes:
        shape = ", ".join("any" if size is None else str(size) for size in spec.shape)
        raise ValueError(
            f"{key} is {name_of(entry.dtype)} {list(entry.shape)}, but the config ({claim}) "
            f"calls for {' or '.join(map(name_of, spec.dtypes))} [{shape}]"
        )


def for_activations(weights: Weights, dtype: torch.dtype) -> Weights:
    """The kernels take float16 scales with either dtype, and bfloat16 ones with bfloat16."""
    tensors = {name: t.to(dtype) if name == "bias" else t for name, t in weights.tensors.items()}
    unfit = {
        n: t for n, t in tensors.items() if t.is_floating_point() and t.dtype not in (torch.float16, dtype)
    }
    if dtype == torch.bfloat16:
        # float16 has more bits, but only within its range.
        fits = all(t.half().float().allclose(t, rtol=2**-8, atol=0) for t in unfit.values())
        tensors |= {name: t.to(torch.float16 if fits else dtype) for name, t in unfit.items()}
        return weights._replace(tensors=tensors)
    for name, tensor in unfit.items():
        tensors[name], exact = tensor.half(), tensor.double()
        # A dead channel's tiny scales may go, as its weights would in a dense float16 model.
        if not (tensors[name] - exact).norm() <= 2**-10 * exact.norm():
            raise ValueError(f"its {name} do not fit float16; load the model with dtype=torch.bfloat16")
    return weights._replace(tensors=tensors)
