"""The vLLM plug-in. vLLM calls `register` in each of its processes, through the wheel's entry point."""

import importlib.metadata
import logging
import os

import kernels_py

ENTRY_POINT, SWITCH = "awq_kernels", "AWQ_KERNELS_VLLM"

log = logging.getLogger(f"vllm.{ENTRY_POINT}")  # vLLM prints only its own loggers


def register() -> None:
    if os.environ.get(SWITCH) != "0" and (reason := _install()):
        log.warning("autoawq-kernels %s steps aside: %s", kernels_py.__version__, reason)


def _install() -> str | None:
    """Changes nothing in vLLM if it gives a reason."""
    if (setting := os.environ.get(SWITCH, "")) not in ("", "1"):
        return f"{SWITCH} is {setting!r}, and may only be 0, 1 or unset"
    try:
        from kernels_py._vllm import registration

        registration.install()
    except Exception as error:  # whatever has changed in vLLM, its server must still start
        return f"it does not recognise this vLLM ({type(error).__name__}: {error})"
    return None


def verdict() -> str:
    """What vLLM would do in this environment."""
    try:
        vllm = f"vLLM {importlib.metadata.version('vllm')}"
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
    if os.environ.get(SWITCH) == "0":
        return f"{vllm} will not use these kernels: {SWITCH} is 0"
    if ENTRY_POINT not in os.environ.get("VLLM_PLUGINS", ENTRY_POINT).split(","):
        return f"{vllm} will not use these kernels: VLLM_PLUGINS does not name {ENTRY_POINT}"
    if reason := _install():
        return f"{vllm} will not use these kernels: the plug-in steps aside, since {reason}"
    from kernels_py._vllm.policy import role_on_this_device

    return f"{vllm} will use these kernels {role_on_this_device()}"
