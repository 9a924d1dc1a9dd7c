"""Self-attention: projections, perhaps norms and a rotation, the cache, attention, and a projection."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache

from kernels_py._hf.forms.norm import may_be_a_norm
from kernels_py._hf.forms.probe import BATCH, TOKENS, Place, Probe, Seen, UnlikeError, agree, expect
from kernels_py._ops.ring_attention import rotated

_IMPLEMENTATION = "awq_kernels_probe"
POSITIONS = ("position_ids", "cache_position")  # the only tensors that attention may pass over
_FAR = 2**22  # some models scale their queries only past a long context


class Scores(NamedTuple):
    scale: float
    softcap: float  # or 0
    sinks: Tensor | None


def scores_of(query: Tensor, options: Mapping[str, Any]) -> Scores:
    """From the keyword arguments of a transformers attention function."""
    for name, value in options.items():
        expect(not isinstance(value, Tensor) or name in (*POSITIONS, "s_aux"), f"its attention takes {name}")
    expect(not options.get("dropout") and options.get("is_causal") is not False, "it is not plainly causal")
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    return Scores(float(scale), float(options.get("softcap") or 0), options.get("s_aux"))


class Rotation(NamedTuple):
    place: Place  # of the cosines and sines
    columns: slice  # of theirs that hold each angle once
    is_interleaved: bool


class AttentionForm(NamedTuple):
    input_place: Place
    cache_place: Place
    layer: int  # of the cache
    inputs: tuple[str, ...]  # the layers of q, k and v, or one that gives them in that order
    heads: tuple[int, int, int]
    norms: tuple[str, ...]  # of q and k, or none
    norms_each_head: bool
    rotation: Rotation | None
    scores: Scores
    output: str
    extra_outputs: int


class _Cache(Cache):
    def __init__(self) -> None:
        super().__init__(layers=[])
        self.updates: list[tuple[Tensor, Tensor, int]] = []

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.updates.append((key_states, value_states, layer_idx))
        return key_states, value_states

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return _FAR


def _attend(module: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    output = module.probe.rows(*args[0].transpose(1, 2).shape)
    module.attended.append((args, options, output.clone()))
    return output, None


AttentionInterface.register(_IMPLEMENTATION, _attend)


def _is_angles(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(isinstance(each, Tensor) for each in value)


def _angles_like(real: tuple[Tensor, Tensor], probe: Probe) -> tuple[tuple[Tensor, ...], slice]:
    """Random ones that repeat as the model's own do, and the columns that hold each once."""
    expect(real[0].dim() == 3 and real[0].shape == real[1].shape, "its angles are not [B, T, D]")
    both, half = torch.stack(real), real[0].shape[-1] // 2
    drawn = probe.normal(2, BATCH, TOKENS, both.shape[-1])
    for first, second in (slice(half), slice(half, None)), (slice(0, None, 2), slice(1, None, 2)):
        if torch.equal(both[..., first], both[..., second]):
            drawn[..., second] = drawn[..., first]
            return drawn.unbind(), first
    return drawn.unbind(), slice(None)


def _source_of(got: Tensor, raw: Tensor, seen: list[Seen]) -> tuple[Seen | None, Tensor]:
    """The call that norms the projection `raw`, if any, and the heads that are left to become `got`."""
    heads = raw.reshape(got.shape)
    for each in seen:
        if agree(each.input, heads):
            return each, each.output.reshape(got.shape)
        if each.input.dim() == 4 and agree(each.input.transpose(1, 2), heads):
            return each, each.output.transpose(1, 2)
    return None, heads


def attention_form(module: nn.Module, real: Mapping[Place, Any]) -> AttentionForm:
    """`real` are the arguments of one of the model's own calls."""
    probe, cache, mask, attended = Probe(module), _Cache(), object(), list[Any]()
    config: Any = copy.deepcopy(vars(module).get("config"))
    expect(config is not None, "it has no config")
    config._attn_implementation = _IMPLEMENTATION
    vars(probe.twin).update(config=config, probe=probe, attended=attended)
    linears = probe.stub_linears()
    for name, child in module.named_children():
        if may_be_a_norm(child):
            probe.stub(name)

    arguments, rotations = dict(real), list[Rotation | None]([None])
    input_place = next(place for place, value in real.items() if isinstance(value, Tensor))
    x = probe.rows(BATCH, TOKENS, real[input_place].shape[-1])
    for place, value in real.items():
        if _is_angles(value):
            arguments[place], columns = _angles_like(value, probe)
            rotations += [Rotation(place, columns, is_interleaved) for is_interleaved in (False, True)]
        elif place in POSITIONS:
            arguments[place] = torch.full((BATCH, TOKENS), _FAR, device="cpu")
        elif not isinstance(value, bool | int | str | None):
            arguments[place] = cache if isinstance(value, Cache) else mask
    got = probe.run(arguments | {input_place: x.clone()})

    expect(len(attended) == len(cache.updates) == 1, "it does not cache and attend once each")
    [((query, key, value, given_mask), options, result)], [(stored_key, stored_value, layer)] = (
        attended,
        cache.updates,
    )
    expect(
        key is stored_key and value is stored_value and given_mask is mask, "it edits the cache or the mask"
    )
    expect(query.shape[-1] == key.shape[-1] == value.shape[-1], "its heads differ in size")
    scores = scores_of(query, options)
    if scores.sinks is not None:
        names = [name for name, tensor in probe.twin._parameters.items() if tensor is scores.sinks]
        expect(names, "its sinks are no parameter")
        scores = scores._replace(sinks=module._parameters[names[0]])
    first, last = probe.take(x, linears), probe.take(result, linears)
    expect(len(first) in (1, 3) and len(last) == 1, "it is not one or three linear layers and then another")
    parts = got if isinstance(got, tuple) else (got,)
    expect(agree(parts[0], last[0].output), "it changes its last layer's output")
    expect(all(each is None for each in parts[1:]), "it returns more")

    wanted = [each.transpose(1, 2) for each in (query, key, value)]
    widths = [each[0, 0].numel() for each in wanted]
    for order, rotation in itertools.product(itertools.permutations(first), rotations):
        if [each.output.shape[-1] for each in order] not in (widths, [sum(widths)]):
            continue
        raw = torch.cat([each.output for each in order], -1).split_with_sizes(widths, -1)
        if not agree(wanted[2], raw[2]):
            continue
        sources = [_source_of(*pair, probe.seen) for pair in zip(wanted[:2], raw, strict=False)]
        norms, heads = [norm for norm, _ in sources if norm], [each for _, each in sources]
        if rotation:
            cos, sin = (each[..., rotation.columns] for each in arguments[rotation.place])
            if 2 * cos.shape[-1] > query.shape[-1]:
                continue
            heads = [rotated(each, cos, sin, rotation.is_interleaved) for each in heads]
        if all(map(agree, wanted, heads)):
            expect(len(norms) == len(probe.seen) != 1, "it norms something other than both q and k")
            return AttentionForm(
                input_place,
                next(place for place, each in arguments.items() if each is cache),
                layer,
                tuple(each.name for each in order),
                (query.shape[1], key.shape[1], value.shape[1]),
                tuple(norm.name for norm in norms),
                all(norm.input.shape[-1] == query.shape[-1] for norm in norms),
                rotation,
                scores,
                last[0].name,
                len(parts) - 1,
            )
    raise UnlikeError("it does more to q, k or v than a norm and a rotation")
