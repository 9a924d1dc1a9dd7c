"""Points torch's extension builder at a toolkit, whichever build of torch this is.

It changes torch for the whole process, so only setup.py and a compiling child process call it.
"""

import os
from types import ModuleType

from kernels_py._build.toolkit import Toolkit


def for_toolkit(toolkit: Toolkit) -> ModuleType:
    import torch
    from torch.utils import cpp_extension

    # With a CUDA version, torch also has ninja follow the headers of .cu files.
    vars(torch.version).update(
        cuda=None if toolkit.is_rocm else toolkit.version, hip=toolkit.version if toolkit.is_rocm else None
    )
    settings = vars(cpp_extension)
    settings["IS_HIP_EXTENSION"] = toolkit.is_rocm
    if toolkit.is_rocm:
        os.environ["HIP_PLATFORM"] = "amd"  # or hipcc hands its files to any nvcc that it finds
        version = tuple(map(int, toolkit.version.split(".")))
        settings.update(ROCM_HOME=str(toolkit.home), HIP_HOME=str(toolkit.home), ROCM_VERSION=version)
    else:
        # The runtime is linked statically, so torch's own may differ.
        settings.update(CUDA_HOME=str(toolkit.home), _check_cuda_version=lambda *_: None)
    return cpp_extension
