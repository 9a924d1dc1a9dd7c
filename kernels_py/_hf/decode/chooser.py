"""The state of sampling and of the stop test, on the device, where a graph can reach it."""

import dataclasses

import torch
from torch import Tensor

from kernels_py._ops.sample import sample

GREEDY = (0.0, 0.0, 1.0, 0.0)
_STOPS = 16  # a multiple of it, so that most calls share a graph


@dataclasses.dataclass
class Chooser:
    settings: Tensor
    seeds: Tensor
    stops: Tensor
    result: Tensor  # tokens and statuses, which one copy takes to the host

    @classmethod
    def start(
        cls, settings: tuple[float, ...], stops: list[int], rows: int, device: torch.device
    ) -> "Chooser":
        """`settings` and `stops` are those of the op. Only sampling draws from torch's generator."""
        result = torch.zeros(2, rows, dtype=torch.int64, device=device)
        seeds = torch.randint(2**62, [rows], device=device) if settings[0] else torch.zeros_like(result[0])
        padded = result.new_tensor(stops + [-1] * (-len(stops) % _STOPS))
        return cls(torch.tensor(settings, dtype=torch.float32, device=device), seeds, padded, result)

    @property
    def tokens(self) -> Tensor:
        return self.result[0]

    @property
    def statuses(self) -> Tensor:
        return self.result[1]

    def choose(self, logits: Tensor) -> None:
        sample(logits, self.settings, self.seeds, self.stops, self.tokens, self.statuses)
        self.seeds.add_(1)

    def clone(self) -> "Chooser":
        return Chooser(*(tensor.clone() for tensor in vars(self).values()))

    def take(self, other: "Chooser") -> None:
        for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            own.copy_(theirs)
