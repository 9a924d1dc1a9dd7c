"""Packing, layers and tools around the quantized kernels. Only the names in __all__ are public."""

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = [
    "ColumnParallelLinear",
    "FP8Cache",
    "KVCache",
    "QuantLinear",
    "RowParallelLinear",
    "convert",
    "cuda_graphs",
    "decode_attention",
    "find_solutions",
    "force_main_loop",
    "force_solution",
    "load_model",
    "pack",
    "pack_exl2",
    "patch_transformers",
    "quantize",
    "unpack",
]

if TYPE_CHECKING:
    from kernels_py._attention import decode_attention
    from kernels_py._cache.kv_cache import KVCache
    from kernels_py._convert import convert, pack, unpack
    from kernels_py._layers.linear import QuantLinear
    from kernels_py._layers.parallel import ColumnParallelLinear, RowParallelLinear
    from kernels_py._models.cache import FP8Cache
    from kernels_py._models.graphs import cuda_graphs
    from kernels_py._models.load import load_model
    from kernels_py._models.patch import patch_transformers
    from kernels_py._pack_exl2 import pack_exl2
    from kernels_py._plans import force_main_loop
    from kernels_py._quantize import quantize
    from kernels_py._tuning.solutions import find_solutions, force_solution

# Imported on first use, so that setup.py can read _build before torch or any extension exists.
_HOMES = {
    "ColumnParallelLinear": "_layers.parallel",
    "FP8Cache": "_models.cache",
    "KVCache": "_cache.kv_cache",
    "QuantLinear": "_layers.linear",
    "RowParallelLinear": "_layers.parallel",
    "convert": "_convert",
    "cuda_graphs": "_models.graphs",
    "decode_attention": "_attention",
    "find_solutions": "_tuning.solutions",
    "force_main_loop": "_plans",
    "force_solution": "_tuning.solutions",
    "load_model": "_models.load",
    "pack": "_convert",
    "pack_exl2": "_pack_exl2",
    "patch_transformers": "_models.patch",
    "quantize": "_quantize",
    "unpack": "_convert",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith("_models") and importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{__name__}.{name} needs transformers: pip install 'transformers>=5.17'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
