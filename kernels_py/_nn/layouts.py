"""QuantLinear's layouts, by name."""

from kernels_py._nn.awq import GemmStorage, GemvFastStorage, GemvStorage
from kernels_py._nn.exl2 import Exl2Storage
from kernels_py._nn.gptq import GptqStorage

STORAGES: dict[str, type[GemmStorage | GemvStorage | GemvFastStorage | GptqStorage | Exl2Storage]] = {
    "gemm": GemmStorage,
    "gemv": GemvStorage,
    "gemv_fast": GemvFastStorage,
    "gptq": GptqStorage,
    "exl2": Exl2Storage,
}
