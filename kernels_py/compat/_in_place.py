"""Gives functions that are written in torch's own ops the rules of our ops' outputs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from kernels_py._base.arguments import expect_writable
from kernels_py._base.gradients import record_writes

Function = TypeVar("Function", bound=Callable[..., None])


def writes(*names: str) -> Callable[[Function], Function]:
    """For a function of positional arguments, which writes those named and has no backward pass."""

    def decorate(function: Function) -> Function:
        places = {name: list(inspect.signature(function).parameters).index(name) for name in names}

        @functools.wraps(function)
        def call(*arguments: Any) -> None:
            # The function itself refuses an output that is missing or no tensor.
            given = {name: arguments[place] for name, place in places.items() if place < len(arguments)}
            outputs = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
            if not torch.compiler.is_compiling():  # where tensors have no addresses
                expect_writable(outputs)
            with torch.no_grad():
                function(*arguments)
            record_writes(function.__name__, list(outputs.values()))

        return cast(Function, call)

    return decorate
