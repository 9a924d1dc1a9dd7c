"""What `awq-kernels info --model` prints."""

import collections
import re
from collections.abc import Iterator
from typing import Any

from kernels_py._formats.registry import LAYOUTS
from kernels_py._hf.decode.generate import fast_path_of
from kernels_py._hf.modules.packed import PackedModule


def explain(model: Any) -> Iterator[tuple[str, str]]:
    """Which path each part takes in `generate`, and why. Parts that differ only in a number come as one."""
    yield "packed layers", "; ".join(_bits_by_layout(model)) or "none"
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


def _bits_by_layout(model: Any) -> Iterator[str]:
    layers = collections.defaultdict(list)
    for module in model.modules():
        for codec in module.codecs.values() if isinstance(module, PackedModule) else ():
            layers[codec.stored.layout].append((module, codec))
    for layout, own in layers.items():
        widths = LAYOUTS[layout].widths
        if layout == "exl2":  # each group has its own
            tables = (module.holder.weights_of(codec).tensors["q_groups"] for module, codec in own)
            widths = tuple(width for table in tables for width in table[::2].tolist())
        bits = " to ".join(map(str, sorted({min(widths), max(widths)})))
        yield f"{len(own)} of {bits} bits, in the {layout} layout"
