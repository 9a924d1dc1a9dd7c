"""What a CUDA graph is to a GPU, for a CPU: a step's ops, run again without the Python between them."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Step = Callable[[], object]

_thread = threading.local()
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)  # on a CPU, these pass no op to the dispatcher


def offer(kernel: Step, *tensors: Sequence[Tensor | None]) -> None:
    """A kernel has run on these. If that was all that an op did, a tape calls it in place of the op."""
    if (offers := getattr(_thread, "offers", None)) is not None:
        offers.append((kernel, _addresses(tensors)))


class Tape:
    """Of `work`, which runs while it is recorded. Every tensor that it makes is kept, at its address."""

    def __init__(self, work: Step) -> None:
        with _Recorder() as recorder, _ReadWatcher() as watcher:
            work()
        # Python may have branched on a value, which a replay would not do again.
        self.is_replayable = not (recorder.has_read or watcher.has_read)
        kept = recorder if self.is_replayable else _Recorder()
        self._steps, self._tensors, self.nbytes = kept.steps, kept.tensors, kept.nbytes

    def replay(self) -> None:
        with torch.inference_mode():  # which may write to either kind of tensor
            for step in self._steps:
                step()


class _ReadWatcher(TorchFunctionMode):
    has_read = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_read |= function in _READS
        return function(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps, self.tensors = list[Step](), list[object]()
        self.has_read, self.nbytes = False, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _thread.offers = offers = list[tuple[Step, set[int]]]()
        try:
            result = op(*args, **kwargs or {})
        finally:
            _thread.offers = None
        self.has_read |= depends_on_values(op, _tensors(args))
        # Aliases, since a tensor's shape may yet be changed in place.
        args, kwargs, made = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
        given = _addresses((args, kwargs))
        new = [(place, each) for place, each in enumerate(_tensors(made)) if not _addresses(each) <= given]
        self.nbytes += sum(each.nbytes for _, each in new)
        if len(offers) == 1 and offers[0][1] <= given | _addresses(made):
            self.steps.append(offers[0][0])
            self.tensors.append((args, kwargs, made))
        elif op is torch.ops.aten.lift_fresh.default:  # a constant, which a later op may overwrite
            self.steps.append(functools.partial(made.copy_, made.clone()))
        elif new or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags):
            self.steps.append(functools.partial(_run_again, op, args, kwargs, new))
        return result


def _run_again(op: Any, args: Any, kwargs: Any, new: Sequence[tuple[int, Tensor]]) -> None:
    result = op(*args, **kwargs)
    results = [result] if isinstance(result, Tensor) else _tensors(result)
    for place, kept in new:
        kept.copy_(results[place])


def depends_on_values(op: Any, inputs: Sequence[Tensor]) -> bool:
    """Whether the op tells Python something of its inputs' values, if only by its result's shape."""
    is_a_gather = op is torch.ops.aten.index.Tensor and all(t.dtype != torch.bool for t in inputs[1:])
    is_a_read = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return is_a_read and not is_a_gather


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _addresses(tree: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in _tensors(tree)}
