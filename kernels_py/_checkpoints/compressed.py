"""What a compressed-tensors config means."""

from collections.abc import Mapping

from kernels_py._checkpoints.patterns import Patterns
from kernels_py._checkpoints.repacked import BLOCK, WIDTHS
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
    texts,
)

# The start of our format's name, by theirs, the weights' type and their width.
_FAMILIES = {
    "pack-quantized": {("int", bits): f"packed_int{bits}" for bits in (4, *WIDTHS)},
    "int-quantized": {("int", bits): f"unpacked_int{bits}" for bits in (4, *WIDTHS)},
    "float-quantized": {("float", 8): "fp8"},
    "mxfp4-pack-quantized": {("float", 4): "mxfp4"},
    "nvfp4-pack-quantized": {("float", 4): "nvfp4"},
}
_FAMILIES["naive-quantized"] = _FAMILIES["int-quantized"] | _FAMILIES["float-quantized"]
_FP4_GROUPS = {"mxfp4": ("group", 32), "nvfp4": ("tensor_group", 16)}
_SHARING = {"group": "columns", "channel": "columns", "block": "blocks", "tensor": "tensor"}


def compressed_tensors(config: Settings) -> Meaning:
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
    return next(iter(targets.values())).format, rules_of_targets(targets)


def rules_of_targets(targets: Mapping[str, Rule]) -> Rules:
    """compressed-tensors tries names, then patterns, then classes, each in sorted order."""
    patterns, ordered = Patterns(), sorted(targets.items())
    plain = {target: rule for target, rule in ordered if not target.startswith("re:")}
    by_pattern = [(patterns.compile(target[3:]), rule) for target, rule in ordered if target not in plain]
    return Rules(plain, by_pattern, {target: rule for target, rule in plain.items() if "." not in target})


def sharing_of_blocks(structure: object) -> tuple[str, int]:
    """Which columns share a scale, and how many rows do, from a config's [outputs, inputs]."""
    sides = structure.split("x") if isinstance(structure, str) else structure
    if not isinstance(sides, list | tuple) or len(sides) != 2:
        raise ValueError(f"expected the two sides of a block in the quantization config, got {structure!r}")
    columns = integer({"a block's side": sides[0]}, "a block's side")
    if columns not in (1, BLOCK):
        raise UnsupportedError(f"blocks of {columns} outputs are not supported; those of 1 and {BLOCK} are")
    return "blocks" if columns == BLOCK else "columns", group_size({"group_size": sides[1]})


def _config_group(name: str, group: Settings, stored_as: object) -> Rule:
    families, weights = (
        one_of("compressed-tensors format", stored_as, _FAMILIES),
        respelled(group.get("weights")),
    )
    kind, bits = str(weights.get("type", "int")), integer(weights, "num_bits")
    is_symmetric = flag(weights, "symmetric", True)
    if (family := families.get((kind, bits))) is None or (kind == "float" and not is_symmetric):
        asymmetric = "" if is_symmetric else "asymmetric "
        raise UnsupportedError(
            f"{asymmetric}{bits}-bit {kind} weights as {stored_as}, set in {name}, are not supported"
        )
    is_grouped = weights.get("group_size") not in (None, -1)
    strategy = weights.get("strategy") or ("group" if is_grouped else "channel")
    size = group_size(weights) if strategy in ("group", "tensor_group") else -1
    if family in _FP4_GROUPS:
        if (strategy, size) != _FP4_GROUPS[family]:
            raise UnsupportedError(f"{family} by {strategy} of {size}, set in {name}, is not supported")
        format_name = family
    else:
        sharing = one_of(f"in {name}, the strategy", strategy, _SHARING)
        if strategy == "block":
            sharing, size = sharing_of_blocks(weights.get("block_structure"))
        format_name = f"{family}_by_{sharing}"
    has_order = weights.get("actorder") in ("group", "dynamic", True)
    if has_order and kind == "float":
        raise UnsupportedError(f"floating-point weights with act-order, set in {name}, are not supported")
    return Rule(
        size,
        stores_zeros=not is_symmetric,
        needs_order=has_order,
        format="compressed-tensors" if format_name == "packed_int4_by_columns" else format_name,
        quantizes_activations=bool(group.get("input_activations") or group.get("output_activations")),
        has_fp8_tokens=_are_fp8_tokens(group.get("input_activations"))
        and not group.get("output_activations"),
    )


def _are_fp8_tokens(inputs: object) -> bool:
    wanted = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}
    return isinstance(inputs, Mapping) and wanted.items() <= {"symmetric": True, **inputs}.items()
