"""Finds Microsoft's compiler, without which nvcc cannot even describe itself."""

import importlib
import os


def prepare_environment() -> None:
    if "VSCMD_ARG_TGT_ARCH" in os.environ:  # a developer prompt; setuptools insists on being told
        os.environ.setdefault("DISTUTILS_USE_SDK", "1")
    compiler = importlib.import_module("setuptools._distutils.ccompiler").new_compiler()
    compiler.initialize()  # its error says what to install
    os.environ["PATH"] = os.path.dirname(compiler.cc) + os.pathsep + os.environ["PATH"]
    for name, folders in ("INCLUDE", type(compiler).include_dirs), ("LIB", type(compiler).library_dirs):
        os.environ.setdefault(name, os.pathsep.join(folders))
