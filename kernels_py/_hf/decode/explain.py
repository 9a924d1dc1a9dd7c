"""What `awq-kernels info --model` prints."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from kernels_py._hf.decode.generate import fast_path_of


def explain(model: Any) -> Iterator[tuple[str, str]]:
    """Which path each part takes in `generate`, and why. Parts that differ only in a number come as one."""
    found = path.find() if (path := fast_path_of(model)) else "it cannot generate, or is split over ranks"
    if isinstance(found, str):
        yield "generate", f"transformers' own loop, since {found}"
        return
    recipe = found[0].recipe
    how = "replayed as a graph" if model.device.type == "cuda" else "without CUDA graphs on this device"
    yield "generate", f"the fast path, {how}" + f", up to {recipe.reach} tokens" * bool(recipe.reach)
    yield "prompts and guesses", "fused" if recipe.takes_several_tokens else "transformers' code"
    counts = collections.Counter(
        (re.sub(r"\b\d+\b", "*", name), text) for name, text in recipe.verdicts.items()
    )
    for (name, text), count in counts.items():
        yield f"{name} ({count})" if count > 1 else name, text
