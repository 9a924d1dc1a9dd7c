"""Lists the public interfaces, an item to a line. Run as a script, it rewrites pinned/."""

import argparse
import ast
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import torch

import kernels_py
from kernels_py._cli import build_parser
from kernels_py._formats.registry import LAYOUTS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest requires it there

PINNED = Path(__file__).resolve().with_name("pinned")
ROOT = PINNED.parents[2]
_UNLISTED_METHODS = ("__init__", "__getstate__", "__setstate__", "__setattr__")
_UNLISTED_METHODS += ("__annotate__", "__annotate_func__")  # Python 3.14's own
_NOT_VARIABLES = {"GEMM_SPLITK", "GEMV_REVSPLITK", "IS_HIP_EXTENSION"}


def python():
    for module in map(importlib.import_module, _public_modules()):
        yield module.__name__
        defined = {name for name, value in vars(module).items() if _home(value) == module.__name__}
        for name in {*getattr(module, "__all__", ()), *filter(_is_public, defined)}:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from _class(path, value) if inspect.isclass(value) else [path + _signature(value)]
    for layout in LAYOUTS:
        for name in kernels_py.QuantLinear(128, 32, layout=layout).state_dict():
            yield f"kernels_py.QuantLinear.{name}: saved buffer of the layout {layout}"


def _public_modules():
    yield from (path.stem for path in (ROOT / "modules").glob("*.py"))
    yield "kernels_py"
    for module in pkgutil.walk_packages(kernels_py.__path__, "kernels_py."):
        if all(map(_is_public, module.name.split("."))):
            yield module.name


def _is_public(name):
    return not name.startswith("_")


def _home(value):
    return getattr(value, "__module__", None)


def _signature(function):
    """Annotations print differently in each version of Python, so only a named tuple's fields are kept."""
    signature = inspect.signature(function)
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in signature.parameters.values()])
    fields = getattr(signature.return_annotation, "_fields", None)
    return f"{bare} -> ({', '.join(fields)})" if fields else str(bare)


def _class(path, cls):
    """What it inherits from torch or transformers is theirs, and varies."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("kernels_py.")]
    base = next(each for each in cls.__mro__ if each not in ours)
    yield f"{path}{_signature(cls)}: class, derived from {base.__name__}"
    for owner in ours:
        for name in filter(_is_public, _attributes_set_by(owner)):
            yield f"{path}.{name}: attribute"
        for name, member in vars(owner).items():
            is_special = (
                name.startswith("__") and inspect.isfunction(member) and name not in _UNLISTED_METHODS
            )
            if _is_public(name) or is_special:
                yield f"{path}.{name}{_member(member)}"


def _member(member):
    if isinstance(member, property):
        return ": writable property" if member.fset else ": property"
    if isinstance(member, classmethod | staticmethod):
        return f"{_signature(member.__func__)}: {type(member).__name__}"
    return _signature(member) if callable(member) else ": attribute"


def _attributes_set_by(cls):
    """From its source, since making an instance may take a process group or a model."""
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def command(parser=None):
    parser = parser or build_parser()
    yield parser.prog
    positions = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from command(each)
        elif action.option_strings:
            for flag in action.option_strings:
                yield f"{parser.prog} {flag}: {_argument(action)}"
        else:
            place = positions.index(action) + 1
            yield f"{parser.prog} {action.dest.upper()}: position={place} {_argument(action)}"


def _argument(action):
    facts = {
        "nargs": 1 if action.nargs is None else action.nargs,
        "choices": action.choices and ",".join(map(str, action.choices)),
        "default": None if action.default in (None, argparse.SUPPRESS) else repr(action.default),
        "required": action.required or None,
    }
    return " ".join(f"{name}={value}" for name, value in facts.items() if value is not None)


def ops():
    for module in pkgutil.iter_modules(importlib.import_module("kernels_py._ops").__path__):
        importlib.import_module(f"kernels_py._ops.{module.name}")
    return (str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("awq_kernels::"))


def environment():
    """Names often reach os.environ through a constant, so every string that looks like one counts."""
    for path in ROOT / "setup.py", *ROOT.glob("modules/*.py"), *ROOT.glob("kernels_py/**/*.py"):
        text = path.read_text(encoding="utf-8")
        yield from re.findall(r"""(?:environ\[|environ\.get\(|getenv\()\s*["'](\w+)""", text)
        yield from re.findall(r'"(\w+)" (?:not )?in (?:os\.)?environ', text)
        if re.search(r"\b(environ|getenv)\b", text):
            yield from set(re.findall(r'"([A-Z][A-Z0-9]*_[A-Z0-9_]+)"', text)) - _NOT_VARIABLES
        yield from re.findall(r'"(AWQ_KERNELS_\w+)"', text)
    for path in ROOT.glob("awq_ext/**/*.*"):
        yield from re.findall(r'getenv\(\s*"(\w+)"', path.read_text(encoding="utf-8"))


def packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield f"name {project['name']}"
    yield f"python {project['requires-python']}"
    yield from (f"script {name} = {target}" for name, target in project["scripts"].items())
    for group, entries in project["entry-points"].items():
        yield from (f"entry point {name} in {group}" for name in entries)
    for extra, requirements in project["optional-dependencies"].items():
        yield from (f"extra {extra}: {requirement}" for requirement in requirements)


LISTINGS = {each.__name__: each for each in (python, command, ops, environment, packaging)}


def found(name):
    return sorted(set(LISTINGS[name]()))


def pinned(name):
    return (PINNED / f"{name}.txt").read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    for name in LISTINGS:
        (PINNED / f"{name}.txt").write_text("\n".join(found(name)) + "\n", encoding="utf-8", newline="\n")
