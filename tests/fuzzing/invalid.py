"""A valid call with one argument spoiled. It must be refused and write nothing, or else be right."""

import torch

from calls import bits_of, copied, tensors_in
from fuzzing.valid import FLOATS, random_call

DTYPES = *FLOATS, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
INTEGERS = -(2**63), -(2**31), -2, -1, 0, 2**31, 2**32 + 64, 2**63 - 1
WRONG_TYPES = "text", [1, 2], 1.5


def resized(tensor, axis, length):
    if tensor.shape[axis] == 0:
        return tensor.new_zeros(*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
    return tensor.index_select(axis, torch.arange(length, device=tensor.device) % tensor.shape[axis])


def spoiled_tensor(draw, tensor):
    axis = draw.randrange(tensor.dim())
    length = tensor.shape[axis]
    spoilers = [
        lambda: resized(tensor, axis, draw.choice([0, max(length - 1, 0), length + 1, length // 2])),
        lambda: resized(tensor, axis, draw.choice([length + 8, 2 * length])),
        lambda: tensor.unsqueeze(draw.choice([0, -1])).clone(),
        lambda: tensor.flatten().clone(),
        lambda: tensor.reshape(tensor.shape[::-1]).clone(),
        lambda: tensor.new_zeros(()),
        lambda: tensor.to(draw.choice(DTYPES), copy=True),
        lambda: tensor.to("cpu", copy=True),
        lambda: draw.choice([None, *WRONG_TYPES]),
    ]
    return draw.choice(spoilers)()


def spoiled(draw, value):
    if torch.is_tensor(value):
        return spoiled_tensor(draw, value)
    if type(value) is int:
        return draw.choice([*INTEGERS, value - 1, value + 1, 2 * value, None, *WRONG_TYPES])
    return draw.choice(WRONG_TYPES[:2])


def refusal_of(call, arguments):
    """The error's text, or None."""
    try:
        call.run(arguments)
    except ValueError as error:
        if ": expected " not in str(error):
            raise
        return str(error)
    except RuntimeError as error:
        if "Expected a value of type" not in str(error):  # the dispatcher's words for a wrong Python type
            raise
        return "a wrong type"
    return None


def as_on_the_cpu(arguments):
    moved = copied(arguments, torch.Tensor.cpu)
    return moved | {"device": -1} if "device" in arguments else moved


def check(draw, device):
    """Spoils one argument after another, until a call is refused. Returns whose, for the run's tally."""
    call = random_call(draw, device)
    while True:
        name = draw.choice([name for name in call.arguments if name not in call.unchecked])
        value = spoiled(draw, call[name])
        arguments = call.fresh(**{name: value})
        before = copied(arguments)
        refusal = refusal_of(call, arguments)
        if refusal:
            break
        if name not in call.beyond_the_oracle:
            call.verify(**{name: before[name]})

    for each, tensor in tensors_in(arguments).items():
        assert torch.equal(bits_of(tensor), bits_of(before[each])), f"a refused call wrote {each}"
    if device.type == "cuda" and "device" not in refusal and name != "device":
        assert refusal_of(call, as_on_the_cpu(before)) == refusal
    call.verify()
    return type(call).__name__
