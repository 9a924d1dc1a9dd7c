"""What an fp8, modelopt or mxfp4 config means. The tensors show which layers are packed."""

from kernels_py._checkpoints.compressed import sharing_of_blocks
from kernels_py._checkpoints.repacked import BLOCK
from kernels_py._checkpoints.rules import Meaning, Rule, Rules
from kernels_py._checkpoints.settings import Settings, UnsupportedError, flag, members, one_of, respelled

_MODELOPT = {
    "FP8": Rule(format="fp8_by_tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Rule(format="fp8_by_columns"),
    "FP8_PB_WO": Rule(BLOCK, format="fp8_by_blocks"),
    "NVFP4": Rule(16, format="modelopt_nvfp4"),
    "W4A16_NVFP4": Rule(16, format="modelopt_nvfp4"),
}


def _any_of(first: Rule, *others: Rule) -> Meaning:
    return first.format, Rules(otherwise=first._replace(alternatives=others, quantizes_activations=True))


def fp8(config: Settings) -> Meaning:
    for key, plain in ("fmt", "e4m3"), ("expert_dtype", "fp8"):
        if config.get(key) not in (None, plain):
            raise UnsupportedError(f"fp8 with a {key} of {config[key]!r} is not supported; {plain} is")
    if (block := config.get("weight_block_size")) is None:
        names = "fp8_by_tensor", "fp8_inv_by_tensor", "fp8_by_columns"
        return _any_of(*(Rule(format=name) for name in names))
    sharing, size = sharing_of_blocks(block)
    return _any_of(*(Rule(size, format=f"{name}_by_{sharing}") for name in ("fp8_inv", "fp8")))


def modelopt(config: Settings) -> Meaning:
    """hf_quant_config.json has the same settings under a key of their own."""
    settings = {**members(config, "quantization"), **config}
    if flag(settings, "pre_quant_scale"):
        raise UnsupportedError("ModelOpt with a pre_quant_scale is not supported")
    parts = [settings]
    if str(settings.get("quant_algo")).upper() == "MIXED_PRECISION":
        parts = [respelled(each) for each in members(settings, "quantized_layers").values()] or parts
    rules = (
        one_of("ModelOpt's quant_algo", str(part.get("quant_algo")).upper(), _MODELOPT) for part in parts
    )
    return _any_of(*dict.fromkeys(rules))


def mxfp4(config: Settings) -> Meaning:
    return "mxfp4_stack", Rules(by_class={"GptOssExperts": Rule(32)})
