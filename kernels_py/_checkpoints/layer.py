"""One packed layer of a checkpoint, checked from the headers alone."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernels_py._base.arguments import FLOAT_DTYPES_AND_FP32, name_of
from kernels_py._checkpoints.format import Spec
from kernels_py._checkpoints.formats import FORMATS, specs_of
from kernels_py._checkpoints.repacked import STACK
from kernels_py._checkpoints.rules import Rule
from kernels_py._checkpoints.scheme import Scheme
from kernels_py._checkpoints.shards import Entry, Shards
from kernels_py._formats.registry import LAYOUTS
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

    def key_of(self, tensor: str) -> str:
        return self.name + FORMATS[self.format].separator + tensor

    def keys(self) -> list[str]:
        return [self.key_of(name) for name in self.entries]

    def fetch(self, shards: Shards) -> dict[str, Tensor]:
        return {name: shards.read(self.key_of(name)) for name in self.entries}

    def read(self, tensors: Mapping[str, Tensor]) -> Weights:
        """From what `fetch` gives."""
        k, n, has_bias = self.features
        used = dict(tensors)
        with blaming(self.name):
            # AutoGPTQ writes a bias of zeros for a layer that has none.
            if not has_bias and "bias" in used and used.pop("bias").any():
                raise ValueError("it has a bias, but the config gives it none")
            if self.rule.is_symmetric:
                if (qzeros := FORMATS[self.format].symmetric_zeros(used["qzeros"], n)) is None:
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
    with blaming(name):
        if (first := scheme.rules.find([name, path], classes)) is None:
            raise ValueError("it is packed, but the quantization config leaves it out")
        errors = []
        for rule in first, *first.alternatives:
            size = features.k if rule.group_size == -1 else min(rule.group_size, features.k)
            layer = StoredLayer(name, scheme.format_of(rule), features, size, dict(entries), rule)
            try:
                _expect_tensors(layer, _specs_of(layer, is_padded))
            except ValueError as error:
                errors.append(error)
            else:
                return layer
        raise errors[0]


def describe_stacks(
    name: str,
    shapes: Mapping[str, Sequence[int]],
    scheme: Scheme,
    entries: Mapping[str, Entry],
    classes: Collection[str],
) -> list[StoredLayer]:
    """A layer for each matrix [experts, K, N] of a module, with every expert's outputs in turn."""
    with blaming(name):
        rule = scheme.rules.find([name], classes)
        if rule is None or FORMATS[scheme.format_of(rule)] is not STACK:
            raise ValueError(
                "its experts are packed as one tensor, but the quantization config does not say so"
            )
        if stray := next((key for key in entries if key.rpartition("_")[0] not in shapes), None):
            raise ValueError(f"it has a tensor {stray}, which the config's {scheme.format} format lacks")
    layers = []
    for matrix, (experts, k, n) in shapes.items():
        own = {
            key.rpartition("_")[2]: entry
            for key, entry in entries.items()
            if key.rpartition("_")[0] == matrix
        }
        features = Features(k, experts * n, True)
        layers.append(
            StoredLayer(f"{name}.{matrix}", scheme.format_of(rule), features, rule.group_size, own, rule)
        )
        with blaming(layers[-1].name):
            _expect_tensors(layers[-1], STACK.stack_specs(experts, k, n))
    return layers


def _specs_of(layer: StoredLayer, is_padded: bool) -> dict[str, Spec]:
    sizes = *layer.features[:2], layer.group_size
    specs = FORMATS[layer.format].unaligned_specs(*sizes) if is_padded else specs_of(layer.format, *sizes)
    return specs | {"bias": Spec(FLOAT_DTYPES_AND_FP32, (layer.features.n,), True)}


def _expect_tensors(layer: StoredLayer, specs: dict[str, Spec]) -> None:
    (k, n, has_bias), rule = layer.features, layer.rule
    needed = {key for key, spec in specs.items() if not spec.is_optional}
    conditions = {
        "bias": has_bias,
        FORMATS[layer.format].order: rule.needs_order,
        "weight_zero_point": rule.stores_zeros,
    }
    needed |= {key for key, is_needed in conditions.items() if is_needed and key in specs}
    if missing := sorted(needed - layer.entries.keys()):
        raise ValueError(f"the config calls for {' and '.join(missing)}, which the checkpoint lacks")
    for key, entry in layer.entries.items():
        if key not in specs or (key == "weight_zero_point" and not rule.stores_zeros):
            raise ValueError(f"it has a tensor {key}, which the config's {layer.format} format lacks")
        _expect(
            key, entry, specs[key], f"{layer.format} with K = {k}, N = {n} and groups of {layer.group_size}"
        )


def _expect(key: str, entry: Entry, spec: Spec, claim: str) -> None:
    if not spec.allows(entry.shape) or entry.dtype not in spec.dtypes:
        shape = ", ".join("any" if size is None else str(size) for size in spec.shape)
        raise ValueError(
            f"{key} is {name_of(entry.dtype)} {list(entry.shape)}, but the config ({claim}) "
            f"calls for {' or '.join(map(name_of, spec.dtypes))} [{shape}]"
        )


def for_activations(weights: Weights, dtype: torch.dtype) -> Weights:
    tensors = {name: t.to(dtype) if name == "bias" else t for name, t in weights.tensors.items()}
    needs_narrowing = LAYOUTS[weights.layout].has_16_bit_scales
    return weights._replace(tensors=in_16_bits(tensors, dtype) if needs_narrowing else tensors)


def in_16_bits(given: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """The kernels take float16 scales with either dtype, and bfloat16 ones with bfloat16."""
    tensors = dict(given)
    unfit = {
        n: t for n, t in tensors.items() if t.is_floating_point() and t.dtype not in (torch.float16, dtype)
    }
    if dtype == torch.bfloat16:
        # float16 has more bits, but only within its range.
        fits = all(t.half().float().allclose(t, rtol=2**-8, atol=0) for t in unfit.values())
        tensors |= {name: t.to(torch.float16 if fits else dtype) for name, t in unfit.items()}
        return tensors
    for name, tensor in unfit.items():
        tensors[name], exact = tensor.half(), tensor.double()
        # A dead channel's tiny scales may go, as its weights would in a dense float16 model.
        if not (tensors[name] - exact).norm() <= 2**-10 * exact.norm():
            raise ValueError(f"its {name} do not fit float16; load the model with dtype=torch.bfloat16")
    return tensors
