"""Installations that public reports saw break. native/test_binary.py checks the binaries' symbols."""

import importlib.metadata
import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import compatible_tags, cpython_tags, parse_tag

from support import ROOT


@pytest.fixture(scope="module")
def installed():
    return importlib.metadata.distribution("autoawq-kernels")


def test_the_install_allows_any_later_torch(installed):
    """AutoAWQ 466."""
    [torch] = [each for each in map(Requirement, installed.requires) if each.name == "torch"]
    versions = ["2.10.0", "2.11.0+cu130", "2.14.1", "3.0.0"]
    assert list(torch.specifier.filter(versions)) == versions
    assert torch.specifier.contains("2.10.0a0+b558c986e8.nv25.11", prereleases=True)  # a vendor's build
    assert not torch.specifier.contains("2.9.1")


@pytest.mark.parametrize("minor", [13, 14])
def test_the_wheel_installs_on_a_later_python(installed, minor):
    """AutoAWQ 521."""
    [tag] = parse_tag(re.search(r"^Tag: (\S+)", installed.read_text("WHEEL"), re.MULTILINE)[1])
    accepted = [
        *cpython_tags((3, minor), [f"cp3{minor}"], [tag.platform]),
        *compatible_tags((3, minor), platforms=[tag.platform]),
    ]
    assert tag in accepted
    assert f"3.{minor}" in SpecifierSet(installed.metadata["Requires-Python"])


def test_the_modules_work_where_autoawq_and_transformers_do_not_import():
    """LlamaFactory 9247."""
    script = """
import sys
sys.modules.update(awq=None, transformers=None, accelerate=None)  # importing these now raises

import torch
from attention_cases import Ring
from kinds import LAYOUTS
from support import assert_same, can_run

device = "cuda" if torch.cuda.is_available() else "cpu"
for kind in (kind for kind in LAYOUTS.values() if can_run(kind.layout, device)):
    layer = kind(256, 64, 128, device, exact=True)
    x = layer.small_integers(3)
    assert_same(layer(x), layer.expected(x))
case = Ring(device)
before = case.snapshot()
case.verify(case.run(), before)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", check=True, timeout=120)
