"""Packing, layers and tools around the quantized kernels. Only the names in __all__ are public."""

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from kernels_py._formats.convert import convert as convert
    from kernels_py._formats.convert import pack as pack
    from kernels_py._formats.convert import unpack as unpack
    from kernels_py._formats.exl2 import pack_exl2 as pack_exl2
    from kernels_py._formats.quantize import quantize as quantize
    from kernels_py._hf.decode.cache import FP8Cache as FP8Cache
    from kernels_py._hf.decode.lending import cuda_graphs as cuda_graphs
    from kernels_py._hf.load.load import load_model as load_model
    from kernels_py._hf.load.patch import patch_transformers as patch_transformers
    from kernels_py._nn.attention import decode_attention as decode_attention
    from kernels_py._nn.cache.kv_cache import KVCache as KVCache
    from kernels_py._nn.linear import QuantLinear as QuantLinear
    from kernels_py._nn.norm import rms_norm as rms_norm
    from kernels_py._nn.parallel import ColumnParallelLinear as ColumnParallelLinear
    from kernels_py._nn.parallel import RowParallelLinear as RowParallelLinear
    from kernels_py._runtime.plans import force_main_loop as force_main_loop
    from kernels_py._runtime.tuning.solutions import find_solutions as find_solutions
    from kernels_py._runtime.tuning.solutions import force_solution as force_solution

# Imported on first use, so that setup.py can read _build before torch or any extension exists.
_HOMES = {
    "ColumnParallelLinear": "_nn.parallel",
    "FP8Cache": "_hf.decode.cache",
    "KVCache": "_nn.cache.kv_cache",
    "QuantLinear": "_nn.linear",
    "RowParallelLinear": "_nn.parallel",
    "convert": "_formats.convert",
    "cuda_graphs": "_hf.decode.lending",
    "decode_attention": "_nn.attention",
    "find_solutions": "_runtime.tuning.solutions",
    "force_main_loop": "_runtime.plans",
    "force_solution": "_runtime.tuning.solutions",
    "load_model": "_hf.load.load",
    "pack": "_formats.convert",
    "pack_exl2": "_formats.exl2",
    "patch_transformers": "_hf.load.patch",
    "quantize": "_formats.quantize",
    "rms_norm": "_nn.norm",
    "unpack": "_formats.convert",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name].startswith("_hf") and importlib.util.find_spec("transformers") is None:
        raise ImportError(f"{__name__}.{name} needs transformers: pip install 'transformers>=5.17'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
