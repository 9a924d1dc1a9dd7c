"""Where this package keeps what it makes on a user's machine."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def absolute(name: str) -> Path:
    return Path(os.path.expanduser(name)).absolute()  # Path.expanduser raises for a user without a home


def cache() -> Path:
    return absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "autoawq-kernels"
