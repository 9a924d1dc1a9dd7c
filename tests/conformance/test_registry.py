"""Nothing stays outside this folder's tests unnoticed."""

import importlib

import torch

from conformance.registry import OPS, Request
from support import ROOT, Recorder

TAKE_NO_WEIGHTS = {"cleanup", "cleanup_buffers_cuda", "prepare_buffers", "set_tuning_params"}


def calls():
    return [entry.make(Request(torch.device("cpu"), 2)) for entry in OPS.values()]


def test_every_dispatcher_op_is_registered():
    with Recorder() as recorder:
        for call in calls():
            call.run(call.fresh())
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("awq_kernels::")}
    assert {op.name() for op, _ in recorder.calls} == defined


def test_every_function_of_the_five_modules_is_registered():
    reached = {getattr(call, role, None) for call in calls() for role in ("function", "make_handle")}
    modules = [importlib.import_module(path.stem) for path in (ROOT / "modules").glob("*.py")]
    missing = {name for module in modules for name in module.__all__ if getattr(module, name) not in reached}
    assert missing == TAKE_NO_WEIGHTS
