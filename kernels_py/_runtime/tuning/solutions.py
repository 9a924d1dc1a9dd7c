"""A matmul's valid plans, and running one by its index."""

import contextlib
from collections.abc import Callable

from kernels_py._base.arguments import reject
from kernels_py._runtime.plans import PLANNERS_CHOICE, current_override, overriding
from kernels_py._runtime.tuning.advisor import listening


def find_solutions(function: Callable[..., object], /, *args: object, **kwargs: object) -> list[str]:
    """Calls `function` once, and describes each valid plan of the quantized CUDA matmul that it makes.

    N must be a multiple of 8. A plan's position is its index for `force_solution`, for this GPU, build and
    problem, M included. The plans are those of the fastest main loop that can run the problem, with "simt"
    and "blas" counting as one. For another loop's, put `force_main_loop` around both calls.
    """
    with listening() as heard:
        function(*args, **kwargs)
    if len(problems := set(heard)) != 1:
        expected = "a call that makes one quantized matmul on a GPU, with M > 0 and N a multiple of 8"
        reject("function", expected, f"one that makes {len(problems)}")
    return [str(plan) for plan in problems.pop().candidates()]


def force_solution(index: int | None) -> contextlib.AbstractContextManager[None]:
    """Runs this thread's CUDA matmuls on solution `index` of `find_solutions` within a `with` block.

    A call that has no such solution raises ValueError. None restores the automatic choice.
    """
    if index is not None and not (isinstance(index, int) and 0 <= index < 2**31):
        reject("index", "a position in the result of find_solutions, or None", repr(index))
    return overriding(current_override()._replace(candidate=PLANNERS_CHOICE if index is None else index))
