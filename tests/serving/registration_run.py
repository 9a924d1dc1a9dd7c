"""Loads vLLM's plug-ins after each of several changes to it, and writes what came of that as JSON."""

import json
import logging.handlers
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

vllm.platforms.current_platform = CpuPlatform()

from vllm import plugins  # noqa: E402
from vllm.model_executor.layers import fused_moe, linear, quantization  # noqa: E402

from kernels_py import _vllm  # noqa: E402


def outcome(change):
    configs, records = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG, logging.handlers.BufferingHandler(100)
    for name in [name for name in sys.modules if name.startswith("kernels_py._vllm.")]:
        if not name.endswith("fusion"):  # which defines an op
            delattr(_vllm, sys.modules.pop(name).__name__.rpartition(".")[2])
    with change, mock.patch.dict(configs), mock.patch.object(_vllm.log, "handlers", [records]):
        plugins.plugins_loaded = False
        plugins.load_general_plugins()
        return {
            "configs": [
                name for name, config in configs.items() if config.__module__.startswith("kernels_py")
            ],
            "verdict": _vllm.verdict(),
            "warnings": [record.getMessage() for record in records.buffer],
            "started_cuda": started.called,
        }


class NewerBase(linear.LinearMethodBase):
    def something_new(self):
        pass

    something_new.__isabstractmethod__ = True


@quantization.register_quantization_config("gptq_marlin")
class AnotherPlugInsConfig(quantization.QuantizationConfig):
    pass


changes = {
    "usual": mock.patch.dict(os.environ),
    "signature": mock.patch.object(fused_moe.FusedMoEMethodBase, "apply", lambda self, layer, x: x),
    "abstract": mock.patch.object(linear, "LinearMethodBase", NewerBase),
    "import": mock.patch.dict(sys.modules, {"vllm.model_executor.parameter": sys}),
    "off": mock.patch.dict(os.environ, AWQ_KERNELS_VLLM="0"),
    "misspelt": mock.patch.dict(os.environ, AWQ_KERNELS_VLLM="off"),
    "asked": mock.patch.dict(os.environ, AWQ_KERNELS_VLLM="1"),
    "filtered": mock.patch.dict(os.environ, VLLM_PLUGINS="another"),
}
with mock.patch.object(torch.cuda, "_lazy_init") as started:
    Path(sys.argv[1]).write_text(json.dumps({name: outcome(change) for name, change in changes.items()}))
