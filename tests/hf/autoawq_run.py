"""Runs AutoAWQ 0.2.9 itself on the CPU, in a process of its own because importing it patches transformers.

`quantize MODEL FOLDER STEP` calibrates a checkpoint, trying every STEPth of AutoAWQ's 20 candidate scales.
`perplexity FOLDER...` prints each one's, a line each.
"""

import gc
import importlib.machinery
import importlib.util
import sys
from unittest import mock

import torch
import transformers

from real_text import TEXT, perplexity

# It imports this to fetch calibration text, which is given here.
sys.modules["datasets"] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("datasets", None))
sys.modules["datasets"].load_dataset = None

import awq  # noqa: E402
from awq.quantize import quantizer  # noqa: E402

gc.freeze()  # it collects after every layer


def quantize(source, folder, step):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    samples = tokenizer(TEXT, return_tensors="pt").input_ids[0, -192:].view(3, 64)
    quantizer.get_calib_dataset = lambda **_: list(samples.split(1))
    quantizer.get_best_device = lambda: "cpu"
    search = quantizer.AwqQuantizer._compute_best_scale

    def search_with_a_true_backup(self, x, w_mean, x_mean, module, *rest):
        """On a CPU its own backup of the weights is the weights, which the search then ruins."""
        module.state_dict = lambda: {k: t.clone() for k, t in torch.nn.Module.state_dict(module).items()}
        try:
            with mock.patch.object(quantizer, "range", lambda count: range(0, count, int(step)), create=True):
                return search(self, x, w_mean, x_mean, module, *rest)
        finally:
            del module.state_dict

    quantizer.AwqQuantizer._compute_best_scale = search_with_a_true_backup
    model = awq.AutoAWQForCausalLM.from_pretrained(source, torch_dtype=torch.float32, device_map=None)
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    model.quantize(tokenizer, quant_config=settings, apply_clip=False)
    model.model.half()
    model.save_quantized(folder)
    tokenizer.save_pretrained(folder)


def print_perplexities(*folders):
    awq.models.base.get_best_device = lambda: "cuda:0"  # or it would insist on Intel's kernels
    for folder in folders:
        model = awq.AutoAWQForCausalLM.from_quantized(folder, fuse_layers=False, device_map={"": "cpu"})
        print("perplexity", perplexity(model.model, folder))


{"quantize": quantize, "perplexity": print_perplexities}[sys.argv[1]](*sys.argv[2:])
