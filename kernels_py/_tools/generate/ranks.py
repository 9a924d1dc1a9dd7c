"""Under torchrun every rank generates, and only the first prints."""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist


def is_split() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and dist.is_torchelastic_launched()


def is_first() -> bool:
    return not dist.is_torchelastic_launched() or os.environ["RANK"] == "0"


def tell(message: str) -> None:
    if is_first():
        print(message, file=sys.stderr)


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
