"""Writes a small file of each format, from values that follow from a formula.

Run as a script, it stores those that this release's folder lacks. A stored sample is never rewritten.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

import kernels_py
import packers
from checkpoints import gptq, write_tensors
from kernels_py._checkpoints.formats import WRITTEN_FORMATS
from kernels_py._cli import main
from kernels_py._formats.numbers import Unpacked
from kernels_py._formats.registry import LAYOUTS, TILED_LAYOUTS
from number_types import BLOCKS, every_code
from support import ROOT

DATA = ROOT / "tests/data"
GROUP = 32
LAYER_K, LAYER_N = 128, 32
LAYERS = [*LAYOUTS, "gptq-act-order"]
# `convert` writes no zero point of 0 into gptq.
CHECKPOINTS = [name for name in WRITTEN_FORMATS if name not in ("gptq", "fp8")]
CHECKPOINTS += ["gptq-symmetric", "compressed-tensors-symmetric-sharded", "saved-act-order", "saved-merged"]

CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 8,
    "tie_word_embeddings": True,
    "rms_norm_eps": 0.001,
}
BLOCK = "model.layers.0"
PACKED_WIDTHS = {
    f"{BLOCK}.self_attn.q_proj": 64,
    f"{BLOCK}.self_attn.v_proj": 16,
    f"{BLOCK}.self_attn.o_proj": 64,
    f"{BLOCK}.mlp.gate_proj": 64,
    f"{BLOCK}.mlp.up_proj": 64,
    f"{BLOCK}.mlp.down_proj": 64,
}
DENSE_SHAPES = {
    "model.embed_tokens.weight": (8, 64),
    "model.norm.weight": (64,),
    f"{BLOCK}.input_layernorm.weight": (64,),
    f"{BLOCK}.post_attention_layernorm.weight": (64,),
    f"{BLOCK}.self_attn.q_proj.bias": (64,),
    f"{BLOCK}.self_attn.v_proj.bias": (16,),
    f"{BLOCK}.self_attn.k_proj.bias": (16,),
    f"{BLOCK}.self_attn.k_proj.weight": (16, 64),  # each format's config must say that it is left dense
}


def integers(seed, limit, *shape):
    """The same under every version of torch and Python, which their generators do not promise."""
    stream = hashlib.shake_128(seed.encode()).digest(torch.Size(shape).numel())
    return torch.tensor(list(stream)).view(shape) % limit


def dense_values(seed, *shape):
    return ((integers(seed, 33, *shape) - 16) / 16).half()


def shuffled(k):
    return torch.arange(k) * 37 % k


class Matrix(NamedTuple):
    """Every weight is exact in float16, also with a bias added."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    g_idx: torch.Tensor

    @classmethod
    def of(cls, sample, seed, k, n):
        codes, zeros = integers(f"{seed} codes", 16, k, n), integers(f"{seed} zeros", 16, k // GROUP, n)
        codes[::GROUP], codes[1::GROUP] = 0, 15  # so that rounding W finds these very codes again
        scales = (1 / (16 << integers(f"{seed} scales", 4, *zeros.shape))).half()
        rows = shuffled(k) if "act-order" in sample else torch.arange(k)
        return cls(codes, scales, zeros.fill_(8) if "symmetric" in sample else zeros, rows // GROUP)

    def weights(self):
        return (self.codes - self.zeros[self.g_idx]) * self.scales[self.g_idx]

    def as_gptq(self):
        return packers.gptq(self.codes, self.scales, self.zeros)._asdict() | {"g_idx": self.g_idx.int()}


def exl2_matrix():
    """Its tensors, and W."""
    widths, order = [6, 4, 3, 2], shuffled(LAYER_K)
    middle = 1 << (torch.tensor(widths).repeat_interleave(GROUP)[:, None] - 1)
    codes = integers("codes", 64, LAYER_K, LAYER_N) % (2 * middle)
    scale_codes, unit = integers("scales", 4, len(widths), LAYER_N), 1 / torch.tensor([256, 128, 64, 32])
    packed = packers.exl2(codes, [(bits, GROUP) for bits in widths], scale_codes, unit, order)._asdict()
    del packed["q_perm"]
    stored = (codes - middle) * ((scale_codes + 1) ** 2 * unit[:, None]).repeat_interleave(GROUP, 0)
    tensors = packed | {"q_scale_max": (unit * 256).half(), "q_invperm": order.argsort().int()}
    return tensors, stored[order.argsort()].half()


def tiled_matrix(sample):
    """Its tensors, and W."""
    matrix = every_code(sample, LAYER_K, LAYER_N, GROUP)
    return TILED_LAYOUTS[sample].encode(Unpacked(*matrix)), matrix.dense(sample, GROUP).half()


def layer_values(sample):
    """W and the bias."""
    if sample in TILED_LAYOUTS:
        return tiled_matrix(sample)[1], dense_values("bias", LAYER_N)
    weights = exl2_matrix()[1] if sample == "exl2" else Matrix.of(sample, "", LAYER_K, LAYER_N).weights()
    return weights, dense_values("bias", LAYER_N)


def blank_layer(sample):
    return kernels_py.QuantLinear(
        LAYER_K, LAYER_N, layout=sample.partition("-")[0], group_size=BLOCKS.get(sample, GROUP)
    )


def write_layer(sample, path):
    weights, bias = layer_values(sample)
    if sample in ("exl2", "gptq-act-order", *TILED_LAYOUTS):  # no rounding leads to these
        tensors = exl2_matrix()[0] if sample == "exl2" else Matrix.of(sample, "", LAYER_K, LAYER_N).as_gptq()
        tensors = tiled_matrix(sample)[0] if sample in TILED_LAYOUTS else tensors
        layer = blank_layer(sample)
        layer.load_state_dict(tensors | {"bias": bias})
    else:
        dense = torch.nn.Linear(LAYER_K, LAYER_N, dtype=torch.float16)
        dense.load_state_dict({"weight": weights.T, "bias": bias})
        layer = kernels_py.QuantLinear.from_linear(dense, layout=sample, group_size=GROUP)
    save_file(layer.state_dict(), path)


def model_values(sample):
    """The packed layers' matrices, and the dense tensors."""
    matrices = {name: Matrix.of(sample, name, 64, n) for name, n in PACKED_WIDTHS.items()}
    return matrices, {key: dense_values(key, *shape) for key, shape in DENSE_SHAPES.items()}


def merged(model):
    """An untrained adapter adds nothing, but leaves its layers dense."""
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["up_proj", "o_proj"])
    ).merge_and_unload()


def write_checkpoint(sample, folder):
    matrices, tensors = model_values(sample)
    for name, matrix in matrices.items():
        tensors |= {f"{name}.{part}": tensor for part, tensor in matrix.as_gptq().items()}
    config = CONFIG | {"quantization_config": gptq(desc_act="act-order" in sample)}
    with tempfile.TemporaryDirectory() as source:
        write_tensors(Path(source), tensors, 2 if "sharded" in sample else 1)
        Path(source, "config.json").write_text(json.dumps(config))
        if sample.startswith("saved"):
            model = kernels_py.load_model(source, device="cpu")
            (merged(model) if "merged" in sample else model).save_pretrained(folder)
        else:
            name = sample.partition("-symmetric")[0]
            assert main(["convert", source, str(folder), "--format", name, "--device", "cpu"]) == 0


def layer_file(release, sample):
    return release / "layers" / f"{sample}.safetensors"


def checkpoint_folder(release, sample):
    return release / "checkpoints" / sample


if __name__ == "__main__":
    for samples, place, write in (
        (LAYERS, layer_file, write_layer),
        (CHECKPOINTS, checkpoint_folder, write_checkpoint),
    ):
        for sample in samples:
            if not (path := place(DATA / kernels_py.__version__, sample)).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write(sample, path)
