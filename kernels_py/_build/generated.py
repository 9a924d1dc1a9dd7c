"""The small sources that follow from the manifest: each layout's kernels, its standard op, each module."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernels_py._build import architectures
from kernels_py._build.manifest import EXTENSIONS, Layout, layouts_of

HOPPER = "sm_90a"


class Source(NamedTuple):
    name: str
    text: str
    targets: Sequence[str] = ()  # of a kernel


def _text(headers: Sequence[str], *lines: str) -> str:
    includes = [f'#include "{header}"' for header in headers]
    return "\n".join([*includes, "namespace awq {", *lines, "}", ""])


def kernels(layout: Layout, targets: Sequence[str], has_all_tiles: bool) -> Iterator[Source]:
    """A file for each main loop, which holds code only for the architectures that run it. Slow ones first."""
    nvidia = [] if architectures.are_amd(targets) else targets
    loops = [
        ("wgmma", False, [name for name in nvidia if name == HOPPER]),
        ("mma", False, nvidia),
        ("mma", True, [name for name in nvidia if has_all_tiles or name != HOPPER]),
        ("simt", False, targets),
    ]
    struct = layout.class_name
    forms = [struct, f"Experts<{struct}>"] if layout.has_grouped_gemm else [struct]
    for loop, is_older, own in loops:
        calls = [f"instantiate<{form}, MainLoop::k{loop.title()}, {str(is_older).lower()}>()" for form in forms]
        headers = [f"matmul/{loop}.cuh"]
        if loop == "simt":
            calls.append(f"instantiate_dequantize<{struct}>()")
            headers.append("matmul/dequantize.cuh")
        text = _text([*headers, f"layouts/{layout.stem}.h"], f"static const bool entered = {' && '.join(calls)};")
        if own:
            yield Source(f"{layout.own_stem}_{loop}{'_older' * is_older}.cu", text, own)


def standard_binding(layout: Layout) -> Source:
    impl = f'library.impl("{layout.stem}", TORCH_BOX(&standard_gemm<{layout.class_name}>));'
    line = f"STABLE_TORCH_LIBRARY_IMPL(awq_kernels, CUDA, library) {{ {impl} }}"
    return Source(f"{layout.stem}.cpp", _text(["bindings/standard_gemm.h", f"layouts/{layout.stem}.h"], line))


def module(extension: str, toolkit_version: str, targets: Sequence[str], digest: str) -> Source:
    """The only source that holds the digest, and so the only one that every edit makes stale."""
    layouts = layouts_of(extension)
    rows = ", ".join(f'{{"{name}", &{layout.class_name}::kTraits}}' for name, layout in layouts.items())
    tables = [*(["planner_methods"] if layouts else []), *EXTENSIONS[extension].method_tables]
    text = _text(
        ["bindings/module.h", *dict.fromkeys(f"layouts/{each.stem}.h" for each in layouts.values())],
        f"const std::vector<NamedLayout> kLayouts{{{rows}}};",
        f'const BuildInfo kBuildInfo{{"{toolkit_version}", "{",".join(targets)}", "{digest}"}};',
        f'PyMODINIT_FUNC PyInit_{extension}() {{ return create_module("{extension}", {{{", ".join(tables)}}}); }}',
    )
    return Source(f"{extension}.cpp", text)
