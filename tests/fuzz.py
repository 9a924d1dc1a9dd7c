"""Checks random calls against their oracles. Each seed is one call, and a failure prints how to replay it."""

import argparse
import faulthandler
import multiprocessing
import os
import random
import sys
import traceback
from collections import Counter
from typing import NamedTuple

import pytest
import torch

from fuzzing import invalid, valid


class Run(NamedTuple):
    device: str
    invalid: bool
    hang_seconds = 60

    def replay_line(self, seed):
        return (
            f"python tests/fuzz.py --device {self.device} --first {seed} --count 1"
            + " --invalid" * self.invalid
        )

    def check(self, seed):
        torch.manual_seed(seed)
        return (invalid if self.invalid else valid).check(random.Random(seed), torch.device(self.device))

    def report(self, seed):
        print(f"FAILED: {self.replay_line(seed)}", flush=True)


def work(run, seeds, current_seed, tallies):
    torch.set_num_threads(1)
    tally = Counter()
    for seed in seeds:
        current_seed.value = seed
        faulthandler.dump_traceback_later(run.hang_seconds, exit=True)
        try:
            tally[run.check(seed)] += 1
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            if run.device != "cpu":
                torch.cuda.synchronize()  # a lost context ends this worker
            run.report(seed)
    tallies.put(tally)


def fuzz(run, seeds, jobs):
    """The calls that passed, by kind. They are made in other processes, so that a crash is reported too."""
    context = multiprocessing.get_context("spawn")
    tallies, current_seeds = context.SimpleQueue(), [context.Value("q", seeds.start) for _ in range(jobs)]
    workers = [
        context.Process(target=work, args=(run, seeds[index::jobs], current_seed, tallies))
        for index, current_seed in enumerate(current_seeds)
    ]
    for worker in workers:
        worker.start()
    total = Counter()
    for worker, current_seed in zip(workers, current_seeds, strict=True):
        worker.join()
        if worker.exitcode:
            run.report(current_seed.value)
        else:
            total += tallies.get()
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--invalid", action="store_true", help="spoil an argument of each call")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    os.environ["AWQ_KERNELS_COMPILE"] = "0"
    seeds = range(options.first, options.first + options.count)
    tally = fuzz(Run(options.device, options.invalid), seeds, options.jobs)
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(f"{tally.total()} of {len(seeds)} passed")
    return tally.total() != len(seeds)


if __name__ == "__main__":
    sys.exit(main())
