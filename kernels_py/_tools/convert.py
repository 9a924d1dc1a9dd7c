"""Rewrite a checkpoint in another format, round a dense one to 4 or 8 bits, or merge an adapter."""

import argparse
import signal
import sys
from typing import TYPE_CHECKING

from kernels_py._checkpoints.formats import DENSE, FORMATS
from kernels_py._tools.harness import options

if TYPE_CHECKING:
    from kernels_py._hf.convert.conversion import DenseReport, Outcome
    from kernels_py._hf.convert.rewrite import Report


def run(arguments: argparse.Namespace) -> int:
    options.need_transformers("this command")
    options.expect_group_size(arguments.group_size)
    if arguments.format == DENSE and arguments.group_size is not None:
        raise ValueError("--format dense has no groups, and takes no --group-size")
    from kernels_py._checkpoints.checkpoint import open_checkpoint
    from kernels_py._checkpoints.output import expect_free
    from kernels_py._hf.convert import conversion, lora

    device, folder = options.choose_device(arguments.device), arguments.output.expanduser().resolve()
    expect_free(folder)
    adapter = None if arguments.adapter is None else lora.open_adapter(arguments.adapter)
    checkpoint = open_checkpoint(arguments.input, is_whole=True)
    # So that being told to stop also removes what was written so far.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        outcome = conversion.convert(
            checkpoint,
            folder,
            arguments.format,
            arguments.group_size,
            device,
            arguments.trust_remote_code,
            adapter,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    report, is_rounded = outcome.report, checkpoint.scheme is None
    if outcome.merged:
        print(_describe_merge(outcome, arguments.format, is_rounded))
    if isinstance(report, conversion.DenseReport):
        print(f"{_describe_dense(report)} Wrote {report.nbytes / 1e6:.0f} MB as {DENSE} to {folder}")
        return 0
    print(f"{describe(report)} Wrote {report.nbytes / 1e6:.0f} MB as {arguments.format} to {folder}")
    takes_any_zeros = FORMATS[arguments.format].writes_zero_point_0
    if is_rounded and not takes_any_zeros:
        print(
            "It is rounded symmetrically, which every GPTQ reader takes. --format gptq_v2 is more accurate."
        )
    elif not takes_any_zeros and not report.is_symmetric:
        print("It keeps the input's zero points. GPTQModel reads those only from --format gptq_v2.")
    if is_rounded and report.bits == 4:
        print(
            "This rounds each weight to nearest. Calibrating loses less quality: "
            "see examples/calibrate.py in the project's repository."
        )
    return 0


def _describe_merge(outcome: "Outcome", format_name: str, is_rounded: bool) -> str:
    text = f"Merged the adapter into {outcome.merged} modules."
    if format_name == DENSE:
        return text
    if is_rounded:
        return f"{text} Rounding them loses some of what it has learned; --format dense keeps all of it."
    if outcome.unpacked:
        text += (
            f" The {outcome.unpacked} that were packed are now dense, since rounding them again would lose "
            "some of what it has learned."
        )
    return text


def _describe_dense(report: "DenseReport") -> str:
    text = f"Dequantized {report.dequantized} layers to {report.dtype}. " * bool(report.dequantized)
    text += "No layer is packed."
    if report.dropped:
        text += (
            f" Left out {len(report.dropped)} tensors that the model does not use and that need a"
            f" quantization config, such as {report.dropped[0]}."
        )
    return text + _describe_left_out(report.left_out)


def _describe_left_out(files: list[str]) -> str:
    return f" Left out other copies of the input's weights: {', '.join(files)}." if files else ""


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
    return text + _describe_left_out(report.left_out)
