"""A program written against a release keeps working. docs/reference/interfaces.md says how to add a name."""

import difflib
import re

import pytest

from interfaces.listings import LISTINGS, ROOT, found, pinned

# Overrides and flags that torch, transformers and argparse describe.
DOCUMENTED_ELSEWHERE = {"forward", "extra_repr", "update", "early_initialization", "-h", "--help"}


@pytest.mark.parametrize("name", LISTINGS)
def test_the_interface_is_the_pinned_one(name):
    changes = "\n".join(difflib.unified_diff(pinned(name), found(name), "pinned", "found", n=0, lineterm=""))
    assert not changes, f"a line that goes may break a program; see docs/reference/interfaces.md\n{changes}"


def undocumented(words):
    """Only code counts: in prose, a name such as `length` or `check` would be found by chance."""
    pages = (path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    code = [span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL)]
    return set(words) - set(re.findall(r"--[\w-]+|\w+", " ".join(code))) - DOCUMENTED_ELSEWHERE


def test_every_python_name_is_documented():
    names = [re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in pinned("python")]
    fields = [field for line in pinned("python") for field in re.findall(r"\w+", line.partition(" -> ")[2])]
    assert not undocumented(name for name in names + fields if not name.startswith("__"))


def test_every_command_and_flag_is_documented():
    assert not undocumented(word for line in pinned("command") for word in line.partition(":")[0].split()[1:])


def test_every_variable_and_extra_of_our_own_is_documented():
    variables = [name for name in pinned("environment") if name.startswith("AWQ_KERNELS_")]
    extras = re.findall(r"^extra (\w+)", "\n".join(pinned("packaging")), re.MULTILINE)
    assert not undocumented(variables + extras)
