"""A config's regular expressions, which must not be able to hang a load."""

import functools
import math
import re
import time
from collections.abc import Callable
from typing import Any

MAX_LENGTH = MAX_REPEATS = 1 << 16
MAX_SLOW_SECONDS = 0.5  # for all of a config's slow matches together
_SLOW_SECONDS = 0.001  # a real pattern takes microseconds

Pattern = Callable[[str], object]  # true if it matches at the start of a name


class Patterns:
    """Compiles those of one config."""

    def __init__(self, source: str = "the quantization config") -> None:
        self._source, self._seconds_left, self._repeats = source, MAX_SLOW_SECONDS, 0

    def compile(self, text: str) -> Pattern:
        import regex  # of the transformers extra, without which the command must still start

        # The regex module unrolls counted repeats as it compiles.
        counts = (max(1, int(count[:9])) for count in re.findall(r"\{(\d+)", text))
        self._repeats += math.prod(counts) - 1
        if len(text) > MAX_LENGTH or self._repeats > MAX_REPEATS:
            raise self._refusal(text, f"exceeds the limit of {MAX_LENGTH} characters or repeats")
        try:
            if not re.search("[({]", text) and len(re.findall("[*+?]", text)) <= 2:
                return re.compile(text).match  # it cannot backtrack far, and a config may have thousands
            return functools.partial(self._match, regex.compile(text))
        except (re.error, regex.error, RecursionError) as error:
            raise ValueError(f"{self._source} has the invalid pattern {text[:80]!r}: {error}") from error

    def _match(self, compiled: Any, name: str) -> object:
        try:
            return compiled.match(name, timeout=_SLOW_SECONDS)
        except TimeoutError:  # perhaps only because the machine is busy
            start = time.thread_time()
        try:
            found = compiled.match(name, timeout=max(self._seconds_left, 0))
        except TimeoutError:
            reason = f"takes more than the limit of {MAX_SLOW_SECONDS} s to match the layers' names"
            raise self._refusal(compiled.pattern, reason) from None
        self._seconds_left -= time.thread_time() - start
        return found

    def _refusal(self, text: str, reason: str) -> ValueError:
        return ValueError(f"{self._source} has the pattern {text[:80]!r}, which {reason}")
