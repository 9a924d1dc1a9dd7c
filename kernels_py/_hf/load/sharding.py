"""Decides what each rank holds of a model, from transformers' tensor-parallel plan."""

import collections
import functools
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kernels_py._checkpoints.layer import StoredLayer, blaming
from kernels_py._checkpoints.shards import Shards
from kernels_py._formats.weights import columns_of_a_share, rows_of_a_share
from kernels_py._hf.modules.packed import Split
from kernels_py._hf.survey.survey import NUMBER, Survey
from kernels_py._nn.collectives import ProcessGroup

_AXES: dict[str, Literal["columns", "rows"]] = {"colwise": "columns", "rowwise": "rows"}


def plan_splits(model: Any, found: Survey, process_group: ProcessGroup) -> dict[str, Split]:
    """By path. A block is split only if all that the plan splits in it are packed layers."""
    for path, _ in found.dense_projections():
        raise ValueError(f"cannot split experts of which some, such as {path}, are not packed")
    for path in found.stacks:
        raise ValueError(f"cannot split experts that are packed as one tensor, as {path} are")
    styles: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for pattern, style in (model.tp_plan or {}).items():
        block, _, child = pattern.rpartition(".")
        if not style.startswith("replicated"):
            styles[block][child] = style
    scaled = {path.rpartition(".")[0] for path in found.activation_scales}
    splits: dict[str, Split] = {}
    for block in dict.fromkeys(path.rpartition(".")[0] for path in found.linears):
        planned = styles.get(NUMBER.sub("*", f"{block}.")[:-1], {})
        children = {f"{block}.{child}": style for child, style in planned.items()}
        children = {path: style for path, style in children.items() if path in found.names.modules}
        if (
            set(children.values()) == _AXES.keys()
            and children.keys() <= found.linears.keys()
            and block not in scaled
            and not found.names.modules[block]._parameters  # such as a sink for each head
        ):
            if "att" in block.rpartition(".")[2]:
                _expect_whole_heads(model.config.get_text_config(), process_group)
            splits |= {path: Split(_AXES[style], process_group) for path, style in children.items()}
    if not splits and not found.experts:
        raise ValueError(f"cannot split {type(model).__name__}: its tp_plan cuts no block of packed layers")
    for path, split in splits.items():
        expect_shares(found.linears[path], split)
    return splits


def _expect_whole_heads(config: Any, process_group: ProcessGroup) -> None:
    for name in "num_attention_heads", "num_key_value_heads":
        if (heads := getattr(config, name, None) or 0) % process_group.size != 0:
            raise ValueError(f"cannot split attention {process_group.size} ways: {name} is {heads}")


def expect_shares(layer: StoredLayer, split: Split) -> None:
    with blaming(layer.name):
        if split.axis == "columns":
            columns_of_a_share(layer.layout, layer.features.n, split.process_group.size)
        else:
            rows_of_a_share(layer.layout, layer.features.k, layer.group_size, split.process_group.size)


def sample_alike(model: Any, process_group: ProcessGroup) -> None:
    """Ranks that drew different tokens would add up the activations of different texts."""
    if model.can_generate():
        model.generate = functools.partial(_generate_from_one_seed, model, process_group)


def _generate_from_one_seed(model: Any, process_group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    seed = int(process_group.gather(torch.randint(2**62, [1]).to(model.device))[0])
    gpus = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus):
            generator.manual_seed(seed)
        return type(model).generate(model, *args, **kwargs)


class EmbeddingShare(nn.Embedding):
    def __init__(self, whole: nn.Embedding, process_group: ProcessGroup) -> None:
        super().__init__(whole.num_embeddings // process_group.size, whole.embedding_dim)
        self._process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        own = input - self._process_group.rank * self.num_embeddings
        is_foreign = (own < 0) | (own >= self.num_embeddings)
        # A token that no rank has stays out of range, and raises as it would unsplit.
        is_foreign &= (input >= 0) & (input < self._process_group.size * self.num_embeddings)
        rows = super().forward(own.masked_fill(is_foreign, 0))
        return self._process_group.add_up(rows.masked_fill(is_foreign.unsqueeze(-1), 0))


class HeadShare(nn.Linear):
    def __init__(self, whole: nn.Linear, process_group: ProcessGroup) -> None:
        super().__init__(
            whole.in_features, whole.out_features // process_group.size, bias=whole.bias is not None
        )
        self._process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        return self._process_group.gather(super().forward(self._process_group.fan_out(input)))


def _vocabulary_paths(model: Any, found: Survey, process_group: ProcessGroup | None) -> list[str]:
    """Of the embedding and the head, if both are plain and can be split."""
    if process_group is None:
        return []
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if type(table) is not nn.Embedding or type(head) is not nn.Linear:
        return []
    paths = [path for path, module in model.named_modules() if module is table or module is head]
    is_even = table.num_embeddings % process_group.size == head.out_features % process_group.size == 0
    return paths if is_even and {*found.linears, *found.dequantized}.isdisjoint(paths) else []


def split_vocabulary(model: Any, found: Survey, process_group: ProcessGroup) -> None:
    for path in _vocabulary_paths(model, found, process_group):
        whole = model.get_submodule(path)
        model.set_submodule(
            path, (HeadShare if isinstance(whole, nn.Linear) else EmbeddingShare)(whole, process_group)
        )


def dense_share(
    model: Any, found: Survey, shards: Shards, process_group: ProcessGroup | None
) -> dict[str, Tensor]:
    """This rank's dense tensors, by their keys in the checkpoint. None has been read yet."""
    cut, tensors = _vocabulary_paths(model, found, process_group), {}
    for stored, key in found.dense.items():
        whole = shards.read(stored)
        tensors[stored] = (
            whole.chunk(process_group.size)[process_group.rank]
            if process_group and key.rpartition(".")[0] in cut
            else whole
        )
    return tensors
