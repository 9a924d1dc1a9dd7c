"""The distribution's version."""

from collections.abc import Mapping

from kernels_py import __version__
from kernels_py._build.toolkit import Toolkit


def full_version(toolkit: Toolkit | None, environ: Mapping[str, str], *, is_sdist: bool = False) -> str:
    """0.1.0+cu130 and the like.

    PyPI takes no suffix. Nor does an sdist or a wheel made from one: pip discards an sdist whose wheel has
    another version.
    """
    if is_sdist or environ.get("PYPI_BUILD") == "1":
        return __version__
    return f"{__version__}+{toolkit.tag if toolkit else 'cpu'}"
