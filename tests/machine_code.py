"""Looks into a compiled extension."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest


def cuobjdump(extension, *arguments):
    if extension.build_info()["platform"] != "CUDA":
        pytest.skip("not a CUDA build")
    from_pypi = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    path = f"{from_pypi}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("cuobjdump", path=path):
        pytest.skip("needs cuobjdump")
    command = ["cuobjdump", *arguments, extension.__file__]
    return subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True
    ).stdout
