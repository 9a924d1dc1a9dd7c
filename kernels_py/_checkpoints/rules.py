"""How a config says that each layer is quantized."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kernels_py._checkpoints.patterns import Pattern


class Rule(NamedTuple):
    group_size: int = -1
    stores_zeros: bool = True
    needs_order: bool = False  # the file must say which group each row is in
    is_symmetric: bool = False  # every zero point is the middle code
    format: str = ""  # a key of formats.FORMATS, unless it is the config's usual one
    quantizes_activations: bool = False  # or may; these kernels keep them in 16 bits
    has_fp8_tokens: bool = False  # the only ones are its inputs: FP8, scaled for each token as it comes
    alternatives: tuple["Rule", ...] = ()  # for a layer whose tensors do not fit this one


class Rules(NamedTuple):
    """In falling precedence. A rule of None leaves its layers dense."""

    by_name: Mapping[str, Rule | None] = {}
    by_pattern: Sequence[tuple[Pattern, Rule | None]] = ()
    by_class: Mapping[str, Rule | None] = {}
    otherwise: Rule | None = None

    def find(self, names: Sequence[str], classes: Collection[str] = ("Linear",)) -> Rule | None:
        """Configs name a layer as its checkpoint does, or as the writer's model did in memory."""
        names = list(dict.fromkeys(names))
        for name in names:
            if name in self.by_name:
                return self.by_name[name]
        for matches, rule in self.by_pattern:
            for name in names:
                if matches(name):
                    return rule
        return next((rule for name, rule in self.by_class.items() if name in classes), self.otherwise)


Meaning = tuple[str, Rules]  # of a config, with its usual format
