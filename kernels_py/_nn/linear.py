"""A quantized replacement for nn.Linear."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch._compile import _disable_dynamo

from kernels_py._base.arguments import FLOAT_DTYPES, expect_matrix_size, expect_shape, reject
from kernels_py._base.capture import is_captured
from kernels_py._base.gradients import is_autocast, needs_gradient
from kernels_py._formats.fusion import GATES, NO_FUSION, Fusion
from kernels_py._formats.interleave import interleave_columns
from kernels_py._formats.layout import Bits, GroupSize
from kernels_py._formats.registry import LAYOUTS
from kernels_py._formats.weights import Weights
from kernels_py._nn.activations import Activations, mode_for
from kernels_py._nn.exl2 import Exl2Storage
from kernels_py._nn.gptq import GptqStorage
from kernels_py._nn.storage import GemmStorage, Storage
from kernels_py._nn.tiled import TiledStorage
from kernels_py._nn.watched import is_watched_by, unwatched, watched

Layer = TypeVar("Layer", bound="QuantLinear")

# By op, for those that are not called in the standard way.
_STORAGES = {
    "awq_gemm": GemmStorage,
    "gptq_gemm": GptqStorage,
    "exl2_gemm": Exl2Storage,
    "tiled_gemm": TiledStorage,
}


class _MatmulWithInputGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, storage: Storage, bias: torch.Tensor | None, *operands: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.storage = storage
        ctx.save_for_backward(*operands)
        return storage.multiply(x, Fusion(bias), *operands)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        operands = ctx.saved_tensors
        weights = ctx.storage.dense(gradient.dtype, *operands)
        # Contiguous, because cuBLAS reads out of bounds where a few rows span 2^31 elements.
        return gradient.contiguous() @ weights.T, None, None, *[None] * len(operands)


class QuantLinear(nn.Module):
    """A quantized nn.Linear: y = x @ W + bias, for float16 or bfloat16 x [..., in_features].

    The state dict holds `bias` and the tensors of `layout`, which docs/reference/format.md defines:

    - "gemm", "gemv" and "gemv_fast" have a checkpoint's `qweight`, `scales` and `qzeros`.
    - "gptq" adds `g_idx`, which an old file may lack. `group_size` need not divide `in_features`. With
      act-order the layer holds only the sorted weights: its `qweight` is None, and `state_dict()` rebuilds
      the original, bit for bit.
    - "exl2" has `q_weight`, `q_invperm`, `q_scale`, `q_scale_max` (undivided) and `q_groups`. Their shapes
      come from the loaded tensors, so `group_size` is ignored, as is a stored `q_perm`. Padding columns are
      dropped from the output.
    - "int8", "int3", "int2", "fp8", "mxfp4" and "nvfp4" have `qweight`, `scales`, `column_scales` and
      `order`, in this package's own form. `group_size` need not divide `in_features`. MXFP4's is always 32,
      and NVFP4's 16.

    `dtype` is the bias's. The 4-bit layouts' scales are float16 unless bfloat16 ones are loaded, and casting
    the module leaves scales alone. Under autocast, x is cast to the autocast dtype. A layer built on the meta
    device loads with `assign=True`, or after `to_empty`, and its shards may come in any order.

    The weights are frozen, and gradients flow to x. The backward pass multiplies by a temporary dense W,
    rounded to the gradient's dtype (for "gemm", to the scales' first).

    With `activations="fp8"`, a Hopper GPU rounds x to FP8 wherever that is faster and x needs no gradient. It
    is for "gemm", "gptq" and "fp8". Copies, pickles, `interleave` and the parallel layers keep the setting,
    and a state dict does not hold it.

    GPTQ and EXL2 layers derive tables from their tensors. The tables follow a load, an assigned buffer,
    `torch.func.functional_call`, and a write to a buffer or to a tensor of `state_dict()`, also through
    `.data`. To see such writes, the layer gives out the tensors that its kernels do not read as a subclass of
    Tensor, whose copies and pickles are plain tensors and whose NumPy arrays are read-only. Like autograd, it
    sees the writes of torch's ops, and not those to a raw pointer or storage.
    """

    bias: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        layout: str = "gemm",
        group_size: GroupSize = 128,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float16,
        activations: Activations = None,
    ) -> None:
        super().__init__()
        if layout not in LAYOUTS:
            reject("layout", f"one of {', '.join(LAYOUTS)}", repr(layout))
        expect_matrix_size(in_features, out_features)
        record, self._mode = LAYOUTS[layout], mode_for(activations, layout)
        self.layout, self.group_size = layout, record.check_layer(in_features, out_features, group_size)
        storage = _STORAGES.get(record.op, Storage)
        self._storage: Storage = storage(layout, in_features, out_features, self.group_size or in_features)
        self.in_features, self.out_features = in_features, out_features
        self._is_captured = False  # whether a CUDA graph may hold the buffers' addresses
        self._revisions: Counter[str] = Counter()
        blank = record.blank(in_features, out_features, group_size, device)
        self._weight_names = tuple(blank)
        for name, tensor in blank.items():
            self.register_buffer(name, tensor)
        self.register_buffer("bias", torch.zeros(out_features, dtype=dtype, device=device) if bias else None)
        for name in self._storage.derived_names:
            self.register_buffer(name, None, persistent=False)
        self._storage.prepare(self)

    @property
    def activations(self) -> Activations:
        return "fp8" if self._mode else None

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        layout: str = "gemm",
        group_size: GroupSize = 128,
        bits: Bits = None,
        activations: Activations = None,
    ) -> "QuantLinear":
        """Rounds a dense layer to nearest, on its own device, and leaves it as it was.

        For "exl2", `bits` (4 by default) and `group_size` are those of `pack_exl2`.
        """
        features = linear.in_features, linear.out_features
        layer = cls(
            *features, False, layout=layout, group_size=group_size, device="meta", activations=activations
        )
        tensors = LAYOUTS[layout].round(linear.weight.detach().T, group_size, bits)
        if linear.bias is not None:
            tensors["bias"] = linear.bias.detach().clone()
        layer._adopt(tensors)
        return layer

    @classmethod
    def interleave(cls, gate: "QuantLinear", up: "QuantLinear") -> "QuantLinear":
        """Copies `gate` and `up` into one layer whose columns alternate, as `forward`'s `gate` takes them.

        The two must agree in features, layout, group size, act-order, dtypes and `activations`, and cannot be
        EXL2.
        """
        for name, layer in ("gate", gate), ("up", up):
            if not isinstance(layer, QuantLinear):
                reject(name, "a QuantLinear", type(layer).__name__)
        if up.activations != gate.activations:
            reject("up", f"activations={gate.activations!r}, as gate has", repr(up.activations))
        return cls._holding(interleave_columns(gate._weights(), up._weights()), gate.activations)

    @classmethod
    def _holding(cls: type[Layer], weights: Weights, activations: Activations = None) -> Layer:
        layer = cls(
            weights.k,
            weights.n,
            False,
            layout=weights.layout,
            group_size=weights.group_size,
            device="meta",
            activations=activations,
        )
        layer._adopt(weights.tensors)
        return layer

    def _adopt(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            setattr(self, name, unwatched(tensor))
        self._storage.prepare(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and name in self._storage.replaced_names:
            self._storage.before_assignment(self, name)
        super().__setattr__(name, value)

    def _weights(self) -> Weights:
        held = {name: self._buffers[name] for name in (*self._weight_names, "bias")}
        tensors = {name: unwatched(t) for name, t in held.items() if t is not None}
        tensors |= self._storage.restored(self)
        k = self.in_features
        return Weights(self.layout, k, self.out_features, self.group_size or k, tensors)

    def forward(
        self, x: torch.Tensor, *, residual: torch.Tensor | None = None, gate: str | None = None
    ) -> torch.Tensor:
        """Returns y = x @ W + bias in a new tensor, with a residual or a gate if one is given.

        A `residual` has the shape and dtype of y, and is added to it. A `gate`, "silu" or "gelu_tanh", gives
        activation(y[..., 0::2]) * y[..., 1::2], which is half as wide, and takes no `residual`.

        The matmul's own launch applies these to its fp32 accumulators, and rounds once. Where a gradient is
        needed, torch applies them to the rounded y instead. torch also adds a bias that needs a gradient or
        whose dtype is not that of x, and under autocast a `residual` of another dtype, with its usual
        promotion.
        """
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            reject("x", f"shape [..., {self.in_features}]", list(x.shape))
        if gate not in GATES:
            reject("gate", f"one of {GATES}", repr(gate))
        if is_autocast(x):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        storage, rows = self._storage, x.reshape(-1, self.in_features)
        if residual is not None:
            expect_shape("residual", residual, [*x.shape[:-1], self.out_features])
            if residual.dtype != x.dtype and gate is None and is_autocast(x):
                return self.forward(x) + residual  # an fp32 residual stream must stay so
            residual = residual.reshape(-1, self.out_features)
        if not storage.is_prepared(self):
            self._prepare_late()
        fusion = Fusion(self._buffers["bias"], residual, GATES.index(gate))
        y = self._multiply(rows, storage.operands(self), fusion)
        return y.view(*x.shape[:-1], y.shape[1])

    @_disable_dynamo  # torch.compiler.disable would import the compiler with this module
    def _prepare_late(self) -> None:
        self._is_captured = False  # as in any module, a graph does not follow a tensor that is replaced
        with torch.inference_mode(False):  # or what it derives could never serve a backward pass
            self._storage.prepare(self)

    def _multiply(
        self, rows: torch.Tensor, operands: Sequence[torch.Tensor | None], fusion: Fusion = NO_FUSION
    ) -> torch.Tensor:
        self._note_capture(rows)
        bias, residual, gate = fusion
        fuses_bias = bias is None or (bias.dtype == rows.dtype and not needs_gradient(bias))
        if fuses_bias and not needs_gradient(rows) and (residual is None or not needs_gradient(residual)):
            return self._storage.multiply(rows, fusion, *operands, mode=self._mode)
        Fusion(None, residual, gate).check(rows, self.out_features)
        fused, left = (bias, None) if fuses_bias else (None, bias)
        if needs_gradient(rows):  # in 16 bits, which is the function that backward differentiates
            y: torch.Tensor = _MatmulWithInputGradient.apply(rows, self._storage, fused, *operands)
        else:
            y = self._storage.multiply(rows, Fusion(fused), *operands, mode=self._mode)
        return Fusion(left, residual, gate).apply(y).to(y.dtype)

    def _note_capture(self, x: torch.Tensor) -> None:
        if is_captured(x):
            self._is_captured = True

    def _expect_no_graph(self) -> None:
        """Before a change that a replay would not follow."""
        if self._is_captured:
            raise RuntimeError(
                "a CUDA graph has captured this layer, and would replay wrongly: the new weights differ in "
                "their shapes, dtypes, bit widths or use of act-order. Load them into a copy.deepcopy of the "
                "module, and capture that"
            )

    def _become(self, other: "QuantLinear") -> None:
        """Takes the weights of a layer with the same features, at the present addresses where they fit."""

        def kind(tensor: torch.Tensor | None) -> object:
            return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)

        unfit = {name for name, tensor in other._buffers.items() if kind(tensor) != kind(self._buffers[name])}
        is_prepared = other._storage.is_prepared(other)
        if unfit or not is_prepared or other._storage.launch_settings() != self._storage.launch_settings():
            self._expect_no_graph()
        for name, tensor in other._buffers.items():
            if tensor is None or name in unfit:
                self._buffers[name] = unwatched(tensor)
            else:
                with torch.inference_mode():  # which may write to either kind of tensor
                    unwatched(self._buffers[name]).copy_(unwatched(tensor))
        self._storage = other._storage
        self._storage.mark_prepared(self, is_prepared)

    def _draft(self) -> "QuantLinear":
        """A copy to try a change on. It shares this layer's hooks."""
        draft = object.__new__(type(self))
        buffers = {name: None if t is None else t.clone() for name, t in self._buffers.items()}
        vars(draft).update(
            vars(self), _buffers=buffers, _storage=copy.copy(self._storage), _is_captured=False
        )
        draft._storage.mark_prepared(draft, self._storage.is_prepared(self))
        return draft

    def _after_write(self, name: str, tensor: torch.Tensor) -> None:
        held = unwatched(self._buffers[name])
        is_held = held is not None and held.device == tensor.device and held.is_set_to(tensor)
        if name in self._storage.replaced_names and not is_held:
            self._become(self._holding(self._weights().with_tensor(name, tensor)))
        elif is_held and (name not in self._storage.replaced_names or self._buffers["sources"] is not None):
            # The next call derives the tables anew, since other tensors may yet change. A replay cannot.
            self._storage.mark_prepared(self, False)
            if self._is_captured:
                self._become(self._holding(self._weights()))

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_is_captured": False, "_is_prepared": self._storage.is_prepared(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_prepared = state.pop("_is_prepared")
        super().__setstate__(state)
        self._storage.mark_prepared(self, is_prepared)

    def extra_repr(self) -> str:
        groups = "" if self.group_size is None else f", group_size={self.group_size}"
        activations = f", activations={self.activations!r}" if self.activations else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, layout={self.layout!r}{groups}{activations}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "QuantLinear":
        weights = [self._buffers[name] for name in self._weight_names]
        derived = [self._buffers[name] for name in self._storage.derived_names]

        def keeping_the_bits(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            if any(tensor is each for each in derived):  # the kernels index by these, even after to_empty
                must_keep = result is not tensor
            else:
                must_keep = result.dtype != tensor.dtype and any(tensor is each for each in weights)
            if must_keep and tensor.is_meta:
                return torch.empty_like(tensor, device=result.device)
            return tensor.to(result.device) if must_keep else result

        was_prepared = self._storage.is_prepared(self)
        super()._apply(keeping_the_bits, recurse)
        self._is_captured &= all(
            a is self._buffers[name] for a, name in zip(weights, self._weight_names, strict=True)
        )
        has_data = not any(buffer.is_meta for buffer in self.buffers(recurse=False))
        self._storage.mark_prepared(self, was_prepared and has_data)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._storage.restored(self).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._storage.replaced_names:
            is_a_copy = self._buffers[name] is None
            destination[prefix + name] = watched(destination[prefix + name], self, name, is_a_copy=is_a_copy)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        incoming = {
            key[len(prefix) :]: unwatched(t) for key, t in state_dict.items() if key.startswith(prefix)
        }
        # A hook may yet rename some other key to one of ours.
        if incoming.keys().isdisjoint(self._weight_names) and not self._load_state_dict_pre_hooks:
            return super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)
        self._revisions.update(
            name for name in incoming if not is_watched_by(state_dict[prefix + name], self)
        )
        has_tables = any(self._buffers[name] is not None for name in self._storage.derived_names)
        if local_metadata.get("assign_to_params_buffers") or not (has_tables or self._is_captured):
            self._is_captured = False
            return self._load(incoming, prefix, local_metadata, *args, **kwargs)
        draft = self._draft()
        draft._load(incoming, prefix, local_metadata, *args, **kwargs)
        self._become(draft)

    def _load(self, incoming: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._storage.before_load(self, incoming)
        for name in self._weight_names:
            present, dtype = getattr(self, name), getattr(incoming.get(name), "dtype", None)
            if present.is_floating_point() and dtype in FLOAT_DTYPES:
                setattr(self, name, present.to(dtype))  # or loading would round the scales
        amended = {prefix + name: value for name, value in incoming.items()}
        super()._load_from_state_dict(amended, prefix, *args, **kwargs)
        try:
            self._storage.prepare(self)
        except ValueError:
            # The rest may be in another shard. If it never comes, the first call raises.
            if incoming.keys() >= set(self._weight_names):
                raise
