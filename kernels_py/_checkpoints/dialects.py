"""What each method's config means. A key that changes the meaning of the bits is honoured or refused."""

import re
from collections.abc import Callable, Mapping

from kernels_py._checkpoints.formats import AWQ_FORMATS
from kernels_py._checkpoints.patterns import Pattern, Patterns
from kernels_py._checkpoints.rules import Rule, Rules
from kernels_py._checkpoints.settings import (
    Settings,
    UnsupportedError,
    flag,
    group_size,
    integer,
    members,
    respelled,
    texts,
    writers,
)

Meaning = tuple[str, Rules]  # with a key of formats.FORMATS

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


def _one_of(what: str, name: object, known: Mapping[str, str]) -> str:
    if str(name) not in known:
        raise UnsupportedError(f"{what} {name!r} is not supported; these are: {', '.join(known)}")
    return known[str(name)]


def _expect_four_bits(settings: Settings, key: str, where: str) -> None:
    if (bits := integer(settings, key)) != 4:
        raise UnsupportedError(
            f"{bits}-bit weights{where} are not supported; only EXL2 may have other than 4"
        )


def _rule(settings: Settings, where: str = "") -> Rule:
    """AWQ, GPTQ and AutoRound share these keys, since GPTQModel and AutoRound write all three."""
    _expect_four_bits(settings, "bits", where)
    for key, plain in ("data_type", ("int", "int_sym", "int_asym")), ("pack_dtype", ("int32", "torch.int32")):
        if settings.get(key) not in (None, *plain):
            raise UnsupportedError(f"a {key} of {settings[key]!r}{where} is not supported; {plain[0]} is")
    if settings.get("act_bits") is not None and integer(settings, "act_bits") < 16:
        raise UnsupportedError(f"quantized activations{where} are not supported")
    if step := next(filter(settings.get, _EXTRA_STEPS), None):
        raise UnsupportedError(f"the quantization config's {step} setting{where} is not supported")
    size = group_size(settings)
    return Rule(
        size, needs_order=flag(settings, "desc_act") and size != -1, is_symmetric=flag(settings, "sym")
    )


def _rules(config: Settings) -> Rules:
    """With GPTQModel's `dynamic` and AutoRound's `extra_config`."""
    patterns, usual = Patterns(), _rule(config)

    def changed(text: str, changes: object) -> Rule | None:
        settings = {**config, **{key: v for key, v in respelled(changes).items() if v is not None}}
        return None if integer(settings, "bits") >= 16 else _rule(settings, f", set for {text!r},")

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
    rules = _rules({**config, "desc_act": False, "sym": not has_zero_points})
    default = "gemv" if config.get("backend") == "llm-awq" else "gemm"
    version = config.get("version") or config.get("format") or config.get("checkpoint_format") or default
    name = _one_of("AWQ version", version, AWQ_FORMATS)
    order = config.get("pack_method") or members(config, "export").get("pack_method")
    if order is None:
        return name, rules
    if name != "awq":
        raise UnsupportedError(f"AWQ version {version!r} with a pack_method is not supported")
    # Only AMD Quark has that key. Its symmetric codes are two's complement, and other writers' are not.
    name = _one_of("pack_method", order, {"reorder": "quark", "order": "quark_in_order"})
    return name if has_zero_points else f"{name}_signed", rules


def _gptq(config: Settings) -> Meaning:
    stated = {str(config[key]) for key in GPTQ_FORMAT_KEYS if config.get(key)}
    if len(stated) > 1:  # the two differ only in the meaning of their zero points
        raise ValueError(f"the quantization config states two formats: {' and '.join(sorted(stated))}")
    name = "marlin" if flag(config, "is_marlin_format") else stated.pop() if stated else "gptq"
    first = "gptq_borrowing" if writers(config) & {"gptqmodel", "auto-round"} else "gptq"
    return _one_of("GPTQ format", name, {"gptq": first, "gptq_v2": "gptq_v2"}), _rules(config)


def _auto_round(config: Settings) -> Meaning:
    rules, packing = _rules(config), config.get("packing_format")
    if packing in (None, "auto") and flag(config, "sym"):  # then the zero points show their own convention
        packing = "auto_round:awq" if "awq" in str(config.get("backend")) else "auto_round:gptq"
    return _one_of("AutoRound's packing_format", packing, _AUTO_ROUND_FORMATS), rules


def _compressed_tensors(config: Settings) -> Meaning:
    """A kv_cache_scheme changes no weight, and the cache stays in 16 bits."""
    for key in "transform_config", "moe_sparsity_config":
        if config.get(key):
            raise UnsupportedError(f"compressed-tensors with a {key} is not supported")
    if members(config, "sparsity_config").get("format", "dense") != "dense":
        raise UnsupportedError("compressed-tensors with sparse weights is not supported")
    targets: dict[str, Rule] = {}
    for name, given in members(config, "config_groups").items():
        group = respelled(given)
        rule = _config_group(name, group, group.get("format") or config.get("format"))
        targets |= dict.fromkeys(texts(group, "targets"), rule)
    if not targets:
        raise ValueError("the quantization config has no config_groups with targets")
    return "compressed-tensors", rules_of_targets(targets)


def rules_of_targets(targets: Mapping[str, Rule]) -> Rules:
    """compressed-tensors tries names, then patterns, then classes, each in sorted order."""
    patterns, ordered = Patterns(), sorted(targets.items())
    plain = {target: rule for target, rule in ordered if not target.startswith("re:")}
    by_pattern = [(patterns.compile(target[3:]), rule) for target, rule in ordered if target not in plain]
    return Rules(plain, by_pattern, {target: rule for target, rule in plain.items() if "." not in target})


def _config_group(name: str, group: Settings, stored_as: object) -> Rule:
    if stored_as != "pack-quantized":
        raise UnsupportedError(f"compressed-tensors format {stored_as!r} is not supported; pack-quantized is")
    if group.get("input_activations") or group.get("output_activations"):
        raise UnsupportedError(f"quantized activations, set in {name}, are not supported")
    weights = respelled(group.get("weights"))
    _expect_four_bits(weights, "num_bits", f", set in {name},")
    is_grouped = weights.get("group_size") not in (None, -1)
    strategy = weights.get("strategy") or ("group" if is_grouped else "channel")
    if weights.get("type", "int") != "int" or strategy not in ("group", "channel"):
        raise UnsupportedError(f"{name} is not supported: only integer weights by group or by channel are")
    size = group_size(weights) if strategy == "group" else -1
    has_order = weights.get("actorder") in ("group", "dynamic", True)
    return Rule(size, stores_zeros=not flag(weights, "symmetric", True), needs_order=has_order)


DIALECTS: dict[str, Callable[[Settings], Meaning]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "exl2": lambda _: ("exl2", Rules(otherwise=Rule())),
}
