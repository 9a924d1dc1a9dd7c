"""Runs a module's own code alone: on the CPU, in float32, with stubs for the children that it calls."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BATCH, TOKENS = 2, 4
_TOLERANCE = 1e-5  # of a row's largest element

Place = int | str  # of an argument


class UnlikeError(Exception):
    """A module computes something else. The message says where it departs."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnlikeError(otherwise)


@contextlib.contextmanager
def failing_as_unlike() -> Iterator[None]:
    """Model code may do anything with what a probe gives it."""
    try:
        yield
    except (UnlikeError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnlikeError(f"it raised {type(error).__name__}: {str(error).splitlines()[:1]}") from error


def by_place(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[Place, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def call(function: Any, arguments: Mapping[Place, Any]) -> Any:
    args = [value for place, value in arguments.items() if isinstance(place, int)]
    return function(*args, **{place: value for place, value in arguments.items() if isinstance(place, str)})


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def agree(got: Any, expected: Tensor) -> bool:
    """In the order of their elements, whatever their shapes."""
    if not isinstance(got, Tensor) or got.numel() != expected.numel() or got.numel() % (BATCH * TOKENS):
        return False
    got, expected = (each.reshape(BATCH * TOKENS, -1) for each in (got, expected))
    return bool(((got - expected).abs() <= _TOLERANCE * expected.abs().amax(1, keepdim=True)).all())


def width_of_linear(module: Any) -> int | None:
    """The outputs of a linear layer, or of peft's wrapper of one."""
    while not isinstance(module, nn.Linear) and "base_layer" in module._modules:
        module = module.base_layer
    return int(module.out_features) if isinstance(module, nn.Linear) else None


class Seen(NamedTuple):
    """One call of a stub."""

    name: str
    arguments: dict[Place, Any]
    input: Tensor
    output: Tensor


class Probe:
    """Every stub answers with new random numbers, so each input of a stub shows where it came from."""

    def __init__(self, module: nn.Module) -> None:
        self._generator = torch.Generator().manual_seed(0)  # the caller's random numbers stay as they were
        self.seen: list[Seen] = []
        self.twin = self._twin_of(module)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def rows(self, *shape: int) -> Tensor:
        """From tiny to huge, since a clamp or an epsilon shows only at one end."""
        sizes = torch.logspace(-4, 4, BATCH * TOKENS, dtype=torch.float32, device="cpu")
        return (self.normal(*shape).view(BATCH * TOKENS, -1) * sizes[:, None]).view(shape)

    def stub(self, name: str, width: int | None = None, extra_outputs: int = 0) -> None:
        """Its output has `width` columns, or else the shape of its first tensor."""

        def answer(*args: Any, **kwargs: Any) -> Any:
            arguments = by_place(args, kwargs)
            x = next(each for each in arguments.values() if isinstance(each, Tensor))
            output = self.rows(*x.shape[:-1], width or x.shape[-1])
            self.seen.append(Seen(name, arguments, x.clone(), output.clone()))
            return (output, *[None] * extra_outputs) if extra_outputs else output

        vars(self.twin._modules[name])["forward"] = answer

    def keep(self, name: str) -> Any:
        """A child that runs its own code, on random tensors."""
        self.twin._modules[name] = self._twin_of(self.twin._modules[name])
        return self.twin._modules[name]

    def stub_linears(self) -> list[str]:
        widths = {name: width_of_linear(child) for name, child in self.twin.named_children()}
        for name, width in widths.items():
            if width:
                self.stub(name, width)
        return [name for name, width in widths.items() if width]

    def run(self, arguments: Mapping[Place, Any]) -> Any:
        with failing_as_unlike(), torch.no_grad(), torch.random.fork_rng([], enabled=self.twin.training):
            return call(self.twin.forward, arguments)

    def take(self, x: Tensor, names: Any) -> list[Seen]:
        """Removes and gives the calls of those stubs on x."""
        found = [each for each in self.seen if each.name in names and agree(each.input, x)]
        self.seen = [each for each in self.seen if not any(each is other for other in found)]
        return found

    def _twin_of(self, module: Any, is_top: bool = True) -> Any:
        """Without hooks. Its own tensors are random, so a form that leaves one out cannot agree."""
        twin = nn.Module.__new__(type(module))
        vars(twin).update(vars(module), _forward_hooks={}, _forward_pre_hooks={})
        vars(twin).pop("forward", None)
        if is_top:
            twin._modules = {
                name: child if child is None else self._twin_of(child, False)
                for name, child in module._modules.items()
            }
            for kind in "_parameters", "_buffers":
                held = vars(module)[kind].items()
                vars(twin)[kind] = {name: t if t is None else self.normal(*t.shape) for name, t in held}
        return twin
