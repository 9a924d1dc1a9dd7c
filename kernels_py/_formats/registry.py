"""Each layout's record, by name. A row of the manifest names its module, whose class is its CamelCase."""

from importlib import import_module

from kernels_py._base.arguments import reject
from kernels_py._build import manifest
from kernels_py._formats.layout import Int4Layout, Layout
from kernels_py._formats.tiled import Tiled

LAYOUTS: dict[str, Layout] = {
    name: getattr(import_module(f"kernels_py._formats.{row.stem}"), row.class_name)(name)
    for name, row in manifest.LAYOUTS.items()
}
INT4_LAYOUTS = {name: layout for name, layout in LAYOUTS.items() if isinstance(layout, Int4Layout)}
TILED_LAYOUTS = {name: layout for name, layout in LAYOUTS.items() if isinstance(layout, Tiled)}


def int4_layout(argument: str, name: str) -> Int4Layout:
    if name not in INT4_LAYOUTS:
        reject(argument, f"one of {', '.join(INT4_LAYOUTS)}", repr(name))
    return INT4_LAYOUTS[name]
