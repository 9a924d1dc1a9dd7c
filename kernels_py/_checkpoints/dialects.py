"""What each method's config means. A key that changes the meaning of the bits is honoured or refused."""

import re
from collections.abc import Callable

from kernels_py._checkpoints import float_methods
from kernels_py._checkpoints.compressed import compressed_tensors
from kernels_py._checkpoints.formats import AWQ_FORMATS
from kernels_py._checkpoints.patterns import Pattern, Patterns
from kernels_py._checkpoints.repacked import WIDTHS
from kernels_py._checkpoints.rules import Meaning, Rule, Rules
from kernels_py._checkpoints.settings import (
    Settings,
    UnsupportedError,
    flag,
    group_size,
    integer,
    members,
    one_of,
    respelled,
    writers,
)

GPTQ_FORMAT_KEYS = ("checkpoint_format", "format")
_AUTO_ROUND_FORMATS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq_borrowing",
    "auto_round:gptq": "gptq_borrowing",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
# Each makes a layer compute more than x @ W.
_EXTRA_STEPS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config", "adapter", "activation")


def _rule(settings: Settings, four_bit_format: str, where: str = "") -> Rule:
    """AWQ, GPTQ and AutoRound share these keys, since GPTQModel and AutoRound write all three."""
    widths = (4, *WIDTHS) if four_bit_format.startswith("gptq") else (4,)
    if (bits := integer(settings, "bits")) not in widths:
        known = ", ".join(map(str, sorted(widths)))
        raise UnsupportedError(f"{bits}-bit weights{where} are not supported; this packing may have {known}")
    for key, plain in ("data_type", ("int", "int_sym", "int_asym")), ("pack_dtype", ("int32", "torch.int32")):
        if settings.get(key) not in (None, *plain):
            raise UnsupportedError(f"a {key} of {settings[key]!r}{where} is not supported; {plain[0]} is")
    if step := next(filter(settings.get, _EXTRA_STEPS), None):
        raise UnsupportedError(f"the quantization config's {step} setting{where} is not supported")
    size = group_size(settings)
    return Rule(
        size,
        needs_order=flag(settings, "desc_act") and size != -1,
        is_symmetric=flag(settings, "sym"),
        format="" if bits == 4 else f"{four_bit_format}_{bits}bit",
        quantizes_activations=settings.get("act_bits") is not None and integer(settings, "act_bits") < 16,
    )


def _rules(config: Settings, four_bit_format: str) -> Rules:
    """With GPTQModel's `dynamic` and AutoRound's `extra_config`."""
    patterns, usual = Patterns(), _rule(config, four_bit_format)

    def changed(text: str, changes: object) -> Rule | None:
        settings = {**config, **{key: v for key, v in respelled(changes).items() if v is not None}}
        return (
            None
            if integer(settings, "bits") >= 16
            else _rule(settings, four_bit_format, f", set for {text!r},")
        )

    by_name: dict[str, Rule | None] = {}
    by_pattern: list[tuple[Pattern, Rule | None]] = []
    for text, changes in members(config, "dynamic").items():
        rule = None if text.startswith("-:") else changed(text, changes)
        by_pattern.append((patterns.compile(re.sub(r"^[+-]:", "", text)), rule))
    for text, changes in members(config, "extra_config").items():
        if re.fullmatch(r"[\w.]+", text):
            by_name[text] = changed(text, changes)
        elif changes:  # AutoRound searches the whole name
            anywhere = text if text.startswith(".*") and "|" not in text else f".*(?:{text})"
            by_pattern.append((patterns.compile(anywhere), changed(text, changes)))
    return Rules(by_name, by_pattern, otherwise=usual)


def _awq(config: Settings) -> Meaning:
    has_zero_points = flag(config, "zero_point", True)
    rules = _rules({**config, "desc_act": False, "sym": not has_zero_points}, "awq")
    default = "gemv" if config.get("backend") == "llm-awq" else "gemm"
    version = config.get("version") or config.get("format") or config.get("checkpoint_format") or default
    name = one_of("AWQ version", version, AWQ_FORMATS)
    order = config.get("pack_method") or members(config, "export").get("pack_method")
    if order is None:
        return name, rules
    if name != "awq":
        raise UnsupportedError(f"AWQ version {version!r} with a pack_method is not supported")
    # Only AMD Quark has that key. Its symmetric codes are two's complement, and other writers' are not.
    name = one_of("pack_method", order, {"reorder": "quark", "order": "quark_in_order"})
    return name if has_zero_points else f"{name}_signed", rules


def _gptq(config: Settings) -> Meaning:
    stated = {str(config[key]) for key in GPTQ_FORMAT_KEYS if config.get(key)}
    if len(stated) > 1:  # the two differ only in the meaning of their zero points
        raise ValueError(f"the quantization config states two formats: {' and '.join(sorted(stated))}")
    name = "marlin" if flag(config, "is_marlin_format") else stated.pop() if stated else "gptq"
    first = "gptq_borrowing" if writers(config) & {"gptqmodel", "auto-round"} else "gptq"
    name = one_of("GPTQ format", name, {"gptq": first, "gptq_v2": "gptq_v2"})
    return name, _rules(config, name)


def _auto_round(config: Settings) -> Meaning:
    packing = config.get("packing_format")
    if packing in (None, "auto") and flag(config, "sym"):  # then the zero points show their own convention
        packing = "auto_round:awq" if "awq" in str(config.get("backend")) else "auto_round:gptq"
    name = one_of("AutoRound's packing_format", packing, _AUTO_ROUND_FORMATS)
    return name, _rules(config, name)


DIALECTS: dict[str, Callable[[Settings], Meaning]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": compressed_tensors,
    "fp8": float_methods.fp8,
    "modelopt": float_methods.modelopt,
    "mxfp4": float_methods.mxfp4,
    "exl2": lambda _: ("exl2", Rules(otherwise=Rule())),
}
