"""A decoder block: branches in a row, each added to the residual stream, with a norm before or after."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from kernels_py._hf.forms.norm import may_be_a_norm
from kernels_py._hf.forms.probe import BATCH, TOKENS, Place, Probe, Seen, UnlikeError, agree, expect


class Forwarded(NamedTuple):
    """Stands for one of the block's own arguments."""

    place: Place


class Branch(NamedTuple):
    norm_before: str | None
    name: str
    input_place: Place
    arguments: dict[Place, Any]  # constants, or Forwarded
    norm_after: str | None
    factor: float


class BlockForm(NamedTuple):
    input_place: Place
    branches: list[Branch]


def _is_constant(value: Any) -> bool:
    return isinstance(value, bool | int | str | None)


def block_form(module: nn.Module, real: Mapping[Place, Any], extra_outputs: Mapping[str, int]) -> BlockForm:
    """`real` are the arguments of a call by the model. `extra_outputs` is by the children that it called."""
    probe = Probe(module)
    norms = {name for name in extra_outputs if may_be_a_norm(module.get_submodule(name))}
    for name, count in extra_outputs.items():
        if not isinstance(module.get_submodule(name), nn.Dropout | nn.Identity):
            probe.stub(name, extra_outputs=count)
    input_place = next(place for place, value in real.items() if isinstance(value, Tensor))
    stream = probe.rows(BATCH, TOKENS, real[input_place].shape[-1])
    # The block may pass these on, and do nothing else with them.
    arguments = {place: value if _is_constant(value) else Forwarded(place) for place, value in real.items()}
    got = probe.run(arguments | {input_place: stream.clone()})
    calls, branches = probe.seen, list[Branch]()

    def norm_of(x: Tensor) -> Seen | None:
        return calls.pop(0) if calls and calls[0].name in norms and agree(calls[0].input, x) else None

    while calls:
        before = norm_of(stream)
        expect(calls and calls[0].name not in norms, "it norms more than its branches")
        main = calls.pop(0)
        expect(
            agree(main.input, before.output if before else stream), "its branches do not follow each other"
        )
        after = norm_of(main.output)
        addend, total = (after or main).output, calls[0].input if calls else got
        factor = _factor(module, stream, addend, total)
        stream = stream + factor * addend
        place = next(place for place, value in main.arguments.items() if isinstance(value, Tensor))
        others = main.arguments | {place: None}
        expect(
            all(isinstance(each, Forwarded) or _is_constant(each) for each in others.values()),
            "it derives arguments",
        )
        branches.append(
            Branch(before and before.name, main.name, place, others, after and after.name, factor)
        )
    expect(branches, "it has no branch")
    return BlockForm(input_place, branches)


def _factor(module: nn.Module, stream: Tensor, addend: Tensor, total: Any) -> float:
    for factor in 1.0, *(value for value in vars(module).values() if isinstance(value, float)):
        if addend.shape == stream.shape and agree(total, stream + factor * addend):
            return factor
    raise UnlikeError("a branch is not simply added to the residual stream")
