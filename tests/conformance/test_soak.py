"""Long runs leave memory as it was, on the host and on the GPU."""

import gc
import mmap
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from conformance.registry import OPS, Request
from fp8_calls import has_fp8
from matmul_calls import ThroughHandle

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
# malloc's heap may settle by a few pages. Over these runs, this is less than its smallest block for each call
# of one op, and a fraction of one handle's tables for each round.
HOST_SLACK_BYTES = 256 << 10


class Memory(NamedTuple):
    host: int
    allocated: int
    reserved: int
    driver: int

    @classmethod
    def now(cls):
        torch.cuda.synchronize()
        gc.collect()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        free, total = torch.cuda.mem_get_info()
        torchs = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return cls(resident_pages * mmap.PAGESIZE, *torchs, total - free)


def assert_flat(one_round, rounds):
    for _ in range(rounds // 20):
        one_round()
    before = Memory.now()
    for _ in range(rounds):
        one_round()
    growth = Memory(*(after - was for after, was in zip(Memory.now(), before, strict=True)))
    print("bytes of growth:", growth)
    assert growth.host <= HOST_SLACK_BYTES
    assert growth[1:] == (0, 0, 0)


@pytest.fixture
def decode_calls():
    absent = () if has_fp8("cuda") else ("fp8-activations", "fp8-by-fp8")
    return [entry.make(Request(torch.device("cuda"), 1)) for name, entry in OPS.items() if name not in absent]


def test_a_million_decode_calls(decode_calls):
    runs = [call.bind(call.fresh()) for call in decode_calls]
    assert_flat(lambda: [run() for run in runs], -(-1_000_000 // len(runs)))
    for call in decode_calls:
        call.verify()


def test_a_thousand_rounds_of_handles(decode_calls):
    """Each round has weights of its own, which only its handle holds."""
    calls = [call for call in decode_calls if isinstance(call, ThroughHandle)]
    assert_flat(lambda: [call.run(call.fresh()) for call in calls], 1000)
    for call in calls:
        call.verify()
