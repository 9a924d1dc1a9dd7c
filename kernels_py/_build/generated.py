"""The small sources that follow from the manifest: each layout's kernels, its standard op, each module."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernels_py._build import architectures
from kernels_py._build.manifest import CPU_EXTENSION, EXTENSIONS, Layout, layouts_of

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
    hopper, struct = [name for name in nvidia if name == HOPPER], layout.class_name
    older = [name for name in nvidia if has_all_tiles or name != HOPPER]
    grouped = [f"Experts<{struct}>"] * layout.has_grouped_gemm
    files = [  # its name, headers, main loop, forms and targets
        ("wgmma", ["wgmma"], "Wgmma", [struct], hopper),
        ("wgmma_grouped", ["elastic"], "Wgmma", grouped, hopper),
        (
            "wgmma_fp8",
            ["fp8_multiplier"],
            "Wgmma",
            [f"Fp8Activations<{struct}>"] * layout.has_fp8_activations,
            hopper,
        ),
        ("mma", ["mma"], "Mma", [struct, *grouped], nvidia),
        ("mma_older", ["mma"], "Mma", [struct, *grouped], older),
        ("simt", ["simt", "dequantize"], "Simt", [struct, *grouped], targets),
    ]
    for name, headers, loop, forms, own in files:
        calls = [
            f"instantiate<{form}, MainLoop::k{loop}, {str(name == 'mma_older').lower()}>()" for form in forms
        ]
        calls += [f"instantiate_dequantize<{struct}>()"] * ("dequantize" in headers)
        paths = [*(f"matmul/{header}.cuh" for header in headers), f"layouts/{layout.stem}.h"]
        if own and forms:
            yield Source(
                f"{layout.own_stem}_{name}.cu",
                _text(paths, f"static const bool entered = {' && '.join(calls)};"),
                own,
            )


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
        f"PyMODINIT_FUNC PyInit_{extension}() {{",
        f'  return create_module("{extension}", {{{", ".join(tables)}}});',
        "}",
    )
    return Source(f"{extension}.cpp", text)


def digest(text: str) -> Source:
    """The same for the CPU's extension."""
    return Source(f"{CPU_EXTENSION}.cpp", f'extern const char kSourceDigest[] = "{text}";\n')
