"""Modules that compute a recognised form in few launches. They serve only a shadow, which nobody edits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernels_py._hf.decode.projection import projections_of
from kernels_py._hf.decode.rings import NO_NORM, NO_ROTATION
from kernels_py._hf.forms.attention import AttentionForm
from kernels_py._hf.forms.block import BlockForm, Forwarded
from kernels_py._hf.forms.mlp import ACTIVATIONS, MlpForm
from kernels_py._hf.forms.moe import MoeForm
from kernels_py._hf.forms.norm import NormForm
from kernels_py._hf.forms.probe import Place, by_place, call, expect, first_of
from kernels_py._hf.modules.blocks import gated
from kernels_py._hf.modules.joined import groups_in
from kernels_py._nn.norm import rms_norm
from kernels_py._ops.dense_gemv import dense_gemv
from kernels_py._ops.routing import sum_slots, topk_softmax


class FusedNorm(nn.Module):
    def __init__(self, module: nn.Module, form: NormForm) -> None:
        super().__init__()
        self.weight, self.eps, self.adds_one = module.get_parameter("weight"), form.eps, form.adds_one

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight: Any = self._parameters["weight"]
        return rms_norm(x, weight, self.eps, residual=residual, add_one=self.adds_one)


class FusedLayerNorm(nn.Module):
    def __init__(self, module: nn.Module, form: NormForm) -> None:
        super().__init__()
        self.weight, self.eps = module.get_parameter("weight"), form.eps

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, None, self.eps)


class FusedHead(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.weight = module.get_parameter("weight")

    def forward(self, x: Tensor) -> Tensor:
        return _dense(x.flatten(0, -2), self.weight, False).view(*x.shape[:-1], -1)


def _dense(x: Tensor, weight: Tensor, is_wide: bool) -> Tensor:
    if len(x) == 1 and x.is_cuda:
        return dense_gemv(x[0], weight, is_wide)[None]
    y = nn.functional.linear(x, weight)
    return y.float() if is_wide else y


class _Branch(nn.Module):
    """It can add its result to the residual stream in its last kernel."""

    def run(self, arguments: dict[Place, Any], residual: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(by_place(args, kwargs), None)


class FusedMoe(_Branch):
    def __init__(self, module: nn.Module, form: MoeForm) -> None:
        super().__init__()
        self._form, self._router = form, [module.get_submodule(form.router).get_parameter("weight")]
        self._experts: list[Any] = [module.get_submodule(form.experts)]

    def run(self, arguments: dict[Place, Any], residual: Tensor | None) -> Tensor:
        [x], form = arguments.values(), self._form
        rows = x.flatten(0, -2)
        shares = rows.new_empty(len(rows), form.top, dtype=torch.float32)
        chosen, unused = (torch.empty_like(shares, dtype=torch.int32) for _ in range(2))
        topk_softmax(_dense(rows, self._router[0], True), shares, chosen, unused)
        slots = self._experts[0].of_slots(rows, chosen, shares)
        flat = None if residual is None else residual.flatten(0, -2)
        return sum_slots(slots, shares, form.normalizes, flat).view(x.shape)


class _Projecting(_Branch):
    """Linear layers on one input, something between, and a linear layer that adds the residual."""

    def __init__(self, module: nn.Module, inputs: Sequence[str], output: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._parts = (module,)  # in a tuple, so that it is no child
        self._first = projections_of([module.get_submodule(name) for name in inputs], dtype)
        [self._last] = projections_of([module.get_submodule(output)], dtype)
        self._groups = [] if self._first[0].is_joined else groups_in(module)

    def project(self, x: Tensor) -> list[Tensor]:
        """One tensor, if one matmul gives all."""
        for group in self._groups:
            group.open(self._parts[0], True)
        try:
            return [projection(x) for projection in self._first]
        finally:
            for group in self._groups:
                group.close()


class FusedMlp(_Projecting):
    def __init__(self, module: nn.Module, form: MlpForm, dtype: torch.dtype) -> None:
        super().__init__(module, form.inputs, form.output, dtype)
        self._activation = form.activation

    def run(self, arguments: dict[Place, Any], residual: Tensor | None) -> Tensor:
        [x] = arguments.values()
        if self._first[0].can_gate:
            return self._last(self._first[0](x, gate=self._activation), residual)
        parts = self.project(x)
        if len(parts) == 1 and self._activation == "silu":
            return self._last(gated(parts[0]), residual)
        gate, factor = parts if len(parts) == 2 else parts[0].chunk(2, -1)
        return self._last(ACTIVATIONS[self._activation](gate) * factor, residual)


class FusedAttention(_Projecting):
    def __init__(self, module: nn.Module, form: AttentionForm, dtype: torch.dtype) -> None:
        super().__init__(module, form.inputs, form.output, dtype)
        norms: list[Any] = [module.get_submodule(name) for name in form.norms]
        expect(all(isinstance(norm, FusedNorm) for norm in norms), "its norms of q and k are not RMSNorm")
        self._form, self._norms, self._head_norm = form, norms, NO_NORM
        if norms and form.norms_each_head and len({(norm.eps, norm.adds_one) for norm in norms}) == 1:
            self._norms = []
            self._head_norm = norms[0].weight, norms[1].weight, norms[0].eps, norms[0].adds_one

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        y = self.run(by_place(args, kwargs), None)
        return (y, *[None] * self._form.extra_outputs) if self._form.extra_outputs else y

    def run(self, arguments: dict[Place, Any], residual: Tensor | None) -> Tensor:
        form, rotation = self._form, NO_ROTATION
        parts = self.project(arguments[form.input_place])
        leading = parts[0].shape[:2]
        if len(parts) == 1:
            heads = list(parts[0].view(*leading, sum(form.heads), -1).split_with_sizes(form.heads, 2))
        else:
            heads = [part.view(*leading, count, -1) for part, count in zip(parts, form.heads, strict=True)]
        for i, norm in enumerate(self._norms):
            heads[i] = norm(heads[i] if form.norms_each_head else heads[i].flatten(2)).view(heads[i].shape)
        if form.rotation:
            (cos, sin), columns = arguments[form.rotation.place], form.rotation.columns
            rotation = cos[..., columns], sin[..., columns], form.rotation.is_interleaved
        ring = arguments[form.cache_place].layers[form.layer]
        return self._last(ring.attend(*heads, form.scores, rotation, self._head_norm).flatten(2), residual)


class FusedBlock(nn.Module):
    def __init__(self, module: nn.Module, form: BlockForm) -> None:
        super().__init__()
        # A model may read its blocks' attributes.
        vars(self).update({name: value for name, value in vars(module).items() if name not in vars(self)})
        vars(self).pop("forward", None)
        self._modules, self._form = module._modules, form

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        given, children = by_place(args, kwargs), dict[Any, Any](self._modules)
        stream: Tensor = given[self._form.input_place]
        addend = None  # a norm's output, which the next norm's kernel can add
        for branch in self._form.branches:
            before, main = children.get(branch.norm_before), children[branch.name]
            if addend is not None and isinstance(before, FusedNorm):
                x, stream = before.forward(stream, addend), addend
            else:
                stream = stream if addend is None else stream + addend
                x = stream if before is None else before.forward(stream)
            arguments = {
                place: given[value.place] if isinstance(value, Forwarded) else value
                for place, value in branch.arguments.items()
            } | {branch.input_place: x}
            addend = None
            if isinstance(main, _Branch) and not branch.norm_after and branch.factor == 1:
                stream = main.run(arguments, stream)
                continue
            y = first_of(call(main.forward, arguments)).reshape(x.shape)  # an MoE may give bare rows
            if branch.norm_after:
                y = children[branch.norm_after].forward(y)
            if branch.norm_after and branch.factor == 1:
                addend = y
            else:
                stream = torch.add(stream, y, alpha=branch.factor)
        return stream if addend is None else stream + addend
