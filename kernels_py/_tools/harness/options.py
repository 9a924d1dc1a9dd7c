"""The meaning of options that several tools share."""

import importlib.util
import re

import torch

from kernels_py._base.arguments import reject
from kernels_py._nn import activations

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def expect_group_size(size: int | None) -> None:
    if size is not None and size <= 0 and size != -1:
        reject("--group-size", "a positive number or -1", size)


def expect_activations(asked: str | None, device: torch.device, main_loop: str | None) -> None:
    if asked and main_loop not in (None, "wgmma"):
        raise ValueError(f"--activations {asked} needs the wgmma loop, but --main-loop forces {main_loop}")
    if asked and (obstacle := activations.obstacle_to_fp8(device)):
        raise ValueError(f"--activations {asked} cannot run on {describe_device(device)}: {obstacle}")


def need_transformers(what: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise RuntimeError(f"{what} needs transformers: pip install 'transformers>=5.17'")


def choose_device(name: str | None) -> torch.device:
    if name is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"--device: expected cpu, cuda or cuda:N, got {name!r}")
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return device
    index, count = device.index or 0, torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"--device {name}: torch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    kind = gpu.gcnArchName if torch.version.hip else f"compute capability {gpu.major}.{gpu.minor}"
    return f"{device} ({gpu.name}, {kind})"
