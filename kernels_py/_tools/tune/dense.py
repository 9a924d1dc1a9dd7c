"""Tunes unquantized matmuls through torch's TunableOp, which keeps a file of its own."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.cuda import tunable
from tqdm import tqdm

TOLERANCE = 0.02  # against the default solution, on outputs of unit variance: over two steps of bfloat16


class DenseShape(NamedTuple):
    k: int
    n: int
    has_bias: bool = False  # TunableOp tunes that as another operator


def tune(
    shapes: Sequence[DenseShape], rows: Sequence[int], dtype: torch.dtype, device: torch.device, table: Path
) -> str:
    """Returns the environment in which a process uses the results."""
    tunable.tuning_enable()
    if not tunable.tuning_is_enabled():
        raise ValueError("PYTORCH_TUNABLEOP_TUNING=0 forbids tuning dense matmuls; unset it for this command")
    # TunableOp ignores a file from other library versions, and yet appends to it. So each gets its own.
    versions = repr((torch.cuda.get_device_name(device), sorted(tunable.get_validators())))
    name = table.with_name(f"{table.stem}-dense-{hashlib.sha256(versions.encode()).hexdigest()[:8]}-%d.csv")
    name.parent.mkdir(parents=True, exist_ok=True)
    tunable.set_filename(str(name), insert_device_ordinal=True)
    Path(tunable.get_filename()).open("a").close()  # TunableOp only warns if it cannot write
    tunable.set_numerical_check_tolerances(True, TOLERANCE, TOLERANCE)
    tunable.enable()
    try:
        _multiply(shapes, rows, dtype, device)
    finally:
        tunable.enable(False)
    file = shlex.quote(str(name))
    return f"PYTORCH_TUNABLEOP_ENABLED=1 PYTORCH_TUNABLEOP_TUNING=0 PYTORCH_TUNABLEOP_FILENAME={file}"


def _multiply(
    shapes: Sequence[DenseShape], rows: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """TunableOp tunes and saves each matmul that its file lacks."""
    with tqdm(total=len(shapes) * len(rows), desc="dense", unit="problem") as progress:
        for k, n, has_bias in shapes:
            weight = torch.randn(n, k, dtype=dtype, device=device).mul_(k**-0.5)
            bias = weight.new_zeros(n) if has_bias else None
            for m in rows:
                torch.nn.functional.linear(torch.randn(m, k, dtype=dtype, device=device), weight, bias)
                progress.update()
