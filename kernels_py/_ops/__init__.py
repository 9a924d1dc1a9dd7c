"""The dispatcher ops: their schemas, their fake and plain PyTorch sides, and the CUDA side's absence.

The schemas live here and not in C++, so that a build without kernels has them too.
"""
