"""Chooses the layers of a model that get FP8 activations, from the checkpoint's headers alone."""

from typing import Any

import torch

from kernels_py._hf.modules.packed import layout_with_fp8
from kernels_py._hf.survey.survey import Survey
from kernels_py._nn import activations

_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def choose(model: Any, found: Survey, placement: Any) -> frozenset[str]:
    """Their paths. `placement` is a device or a device map. Raises if asking would change nothing."""
    head = model.get_output_embeddings()
    linears = {
        path: layer
        for path, layer in found.linears.items()
        if ".experts." not in path and (head is None or found.names.modules.get(path) is not head)
    }
    layouts = {
        path: layout
        for path, layer in linears.items()
        if (layout := layout_with_fp8(layer.layout, layer.features.n))
    }
    if not layouts:
        held = ", ".join(sorted({layer.layout for layer in linears.values()}))
        raise ValueError(
            "FP8 activations need linear layers of 4-bit integers with zero points, or of FP8, but "
            + (f"this model's are in the layout {held}" if held else "this model has no packed ones")
            + "; `awq-kernels convert --format awq` repacks gemv_fast" * ("gemv_fast" in held)
        )
    shapes = {(layouts[path], *linears[path].features[:2], linears[path].group_size) for path in layouts}
    for device in _devices_of(placement):
        obstacles = [activations.obstacle_to_fp8(device, *shape) for shape in sorted(shapes)]
        if all(obstacles):
            raise ValueError(f"no layer can take FP8 activations on {device}, because {obstacles[0]}")
    return frozenset(layouts)


def _devices_of(placement: Any) -> list[torch.device]:
    """That may get packed layers, which are never offloaded from a GPU."""
    if isinstance(placement, dict):
        places = set(placement.values()) - {"disk"}
    else:
        places = set(range(torch.cuda.device_count())) if placement in _AUTOMATIC_MAPS else {placement}
    devices = [torch.device("cuda", each) if isinstance(each, int) else torch.device(each) for each in places]
    return sorted((each for each in devices if each.type != "cpu"), key=str) or [torch.device("cpu")]
