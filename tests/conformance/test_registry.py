"""Nothing stays outside this folder's tests unnoticed."""

import importlib

import pytest
import torch

from conformance.registry import OPS, Request
from interfaces import listings
from kernels_py._runtime.native import extensions
from support import ROOT, Recorder

TAKE_NO_WEIGHTS = {"cleanup", "cleanup_buffers_cuda", "prepare_buffers", "set_tuning_params"}


def calls():
    return [entry.make(Request(torch.device("cpu"), 2)) for entry in OPS.values()]


def defined_ops():
    return {schema.partition("(")[0] for schema in listings.ops()}


def test_every_dispatcher_op_is_registered():
    with Recorder() as recorder:
        for call in calls():
            call.run(call.fresh())
    assert {op.name() for op, _ in recorder.calls} == defined_ops()


def test_every_op_has_a_cuda_side():
    """Without one, CUDA tensors would take the plain side unnoticed."""
    names = defined_ops()
    if absent := [name for name, extension in extensions.items() if extension.module is None]:
        pytest.skip(f"this build has no {', '.join(absent)}")
    assert {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")} == names


def test_every_function_of_the_five_modules_is_registered():
    reached = {getattr(call, role, None) for call in calls() for role in ("function", "make_handle")}
    modules = [importlib.import_module(path.stem) for path in (ROOT / "modules").glob("*.py")]
    missing = {name for module in modules for name in module.__all__ if getattr(module, name) not in reached}
    assert missing == TAKE_NO_WEIGHTS
