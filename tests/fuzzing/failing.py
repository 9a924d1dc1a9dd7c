"""A run that fails in each way, where the fuzzer's processes can import it."""

import os
import signal
import time

import pytest

import fuzz


class Failing(fuzz.Run):
    hang_seconds = 1

    def check(self, seed):
        if seed == 3:
            pytest.fail("a wrong value")
        if seed == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        if seed == 7:
            time.sleep(60)
        return "passed"
