"""Looks into a compiled extension."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest


def cuobjdump(extension, *arguments, file=None, cwd=None):
    if extension.build_info()["platform"] != "CUDA":
        pytest.skip("not a CUDA build")
    from_pypi = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    path = f"{from_pypi}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("cuobjdump", path=path):
        pytest.skip("needs cuobjdump")
    command = ["cuobjdump", *arguments, file or extension.__file__]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True
    ).stdout


class Instruction(NamedTuple):
    text: str
    signals: int  # the scoreboard that counts its result, or NO_SCOREBOARD
    awaits: int  # a bit for each scoreboard


NO_SCOREBOARD = 7


def instructions(sass):
    """From Volta on, an instruction's second word holds its scoreboards."""
    for text, word in re.findall(r"\*/ +([^;\n]+); +/\* \w+ \*/\s+/\* (\w+) \*/", sass):
        yield Instruction(text, int(word, 16) >> 46 & 7, int(word, 16) >> 52 & 63)
