"""Rewrite a checkpoint in another format, or round a dense one to 4 or 8 bits."""

import argparse
import signal
import sys
from typing import TYPE_CHECKING

from kernels_py._checkpoints.formats import FORMATS
from kernels_py._tools.harness import options

if TYPE_CHECKING:
    from kernels_py._hf.convert.rewrite import Report


def run(arguments: argparse.Namespace) -> int:
    options.need_transformers("this command")
    options.expect_group_size(arguments.group_size)
    from kernels_py._checkpoints.checkpoint import open_checkpoint
    from kernels_py._checkpoints.output import expect_free
    from kernels_py._hf.convert.rewrite import rewrite

    device, folder = options.choose_device(arguments.device), arguments.output.expanduser().resolve()
    expect_free(folder)
    checkpoint = open_checkpoint(arguments.input, is_whole=True)
    # So that being told to stop also removes what was written so far.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        report = rewrite(
            checkpoint, folder, arguments.format, arguments.group_size, device, arguments.trust_remote_code
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"{describe(report)} Wrote {report.nbytes / 1e6:.0f} MB as {arguments.format} to {folder}")
    takes_any_zeros = FORMATS[arguments.format].writes_zero_point_0
    if checkpoint.scheme is None and not takes_any_zeros:
        print(
            "It is rounded symmetrically, which every GPTQ reader takes. --format gptq_v2 is more accurate."
        )
    elif not takes_any_zeros and not report.is_symmetric:
        print("It keeps the input's zero points. GPTQModel reads those only from --format gptq_v2.")
    return 0


def describe(report: "Report") -> str:
    sizes = " and ".join(map(str, report.group_sizes))
    text = f"Packed {report.packed} layers to {report.bits} bits, group size {sizes}."
    if report.rounded_again:
        text += (
            f" Rounded {report.rounded_again} of them a second time, since the format lacks their numbers."
        )
    if report.left_dense:
        name, reason = next(iter(report.left_dense.items()))
        text += f" Left {len(report.left_dense)} layers dense, such as {name}: {reason}."
    if report.left_out:
        text += f" Left out other copies of the input's weights: {', '.join(report.left_out)}."
    return text
