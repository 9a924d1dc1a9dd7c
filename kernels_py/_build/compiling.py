"""Compiles and links extensions with ninja, for setup.py and for compiling on demand."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from kernels_py._build import flags, generated, manifest
from kernels_py._build.errors import BuildError
from kernels_py._build.toolkit import Toolkit


class Build:
    """Extensions share the objects whose commands agree."""

    def __init__(self, toolkit: Toolkit | None, sources: Path, folder: Path) -> None:
        self._toolkit, self._sources, self.folder = toolkit, sources, folder
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise BuildError("building needs torch's headers: pip install torch")
        self._torch, self._digest = Path(spec.origin).parent, manifest.source_digest(sources)
        self._is_windows = sys.platform == "win32"
        self._cache = ["ccache"] if shutil.which("ccache") and not self._is_windows else []
        self._steps: dict[str, str] = {}  # by output
        (folder / "generated").mkdir(parents=True, exist_ok=True)

    def add(
        self,
        extension: str,
        targets: Sequence[str],
        layouts: Collection[str] = manifest.LAYOUTS,
        has_all_tiles: bool = False,
    ) -> Path:
        """Returns the file that `run` will make. Only `layouts` get their kernels."""
        assert self._toolkit
        made = [generated.module(extension, self._toolkit.version, targets, self._digest)]
        for name, layout in manifest.layouts_of(extension).items():
            made += generated.kernels(layout, targets, has_all_tiles) if name in layouts else ()
            made += [] if layout.has_own_binding else [generated.standard_binding(layout)]
        objects = [self._compile(self._write(each), each.name, each.targets) for each in made]
        for name in manifest.sources(extension):
            own = ["-DAWQ_ALL_TILES=1"] if has_all_tiles and name == "core/device.cu" else []
            objects.append(self._compile(self._sources / name, name, targets, own))
        return self._link(extension, objects, self._toolkit)

    def add_cpu(self) -> Path:
        """Likewise, for the extension that needs no toolkit."""
        digest = generated.digest(self._digest)
        objects = [self._compile(self._write(digest), digest.name)]
        objects += [self._compile(self._sources / name, name, own=["-O3"]) for name in manifest.CPU_SOURCES]
        for name, own in flags.instruction_sets().items():
            source, naming = self._sources / manifest.CPU_KERNELS, f"-DAWQ_KERNELS=kernels_{name}"
            objects.append(self._compile(source, f"cpu/{name}", own=[*own, naming]))
        return self._link(manifest.CPU_EXTENSION, objects, None)

    def _link(self, extension: str, objects: Sequence[str], toolkit: Toolkit | None) -> Path:
        output = f"{extension}.{'pyd' if self._is_windows else 'so'}"
        naming = [f"/OUT:{output}"] if self._is_windows else ["-o", output]
        libraries = flags.libraries(toolkit, self._torch)
        self._step(output, "link", objects, [*flags.linker(), *objects, *naming, *libraries])
        return self.folder / output

    def _write(self, source: generated.Source) -> Path:
        path = self.folder / "generated" / source.name
        if not path.exists() or path.read_text() != source.text:  # ninja goes by the time of writing
            path.write_text(source.text)
        return path

    def _compile(self, source: Path, name: str, targets: Sequence[str] = (), own: Sequence[str] = ()) -> str:
        is_kernel = source.suffix == ".cu"
        variant = "+".join(targets).replace(":", "_") if is_kernel else "host"
        output = f"{variant}/{name}.{'obj' if self._is_windows else 'o'}"
        if is_kernel:
            assert self._toolkit
            command = [*flags.device(self._toolkit, self._sources, targets), *own]
        else:
            command = flags.host(self._toolkit, self._sources, self._torch, own)
        if self._is_windows and not is_kernel:
            self._step(
                output, "msvc", [str(source)], [*command, "/showIncludes", "/c", str(source), f"/Fo{output}"]
            )
        else:
            ends = ["-MD", "-MF", f"{output}.d", "-c", str(source), "-o", output]
            self._step(output, "compile", [str(source)], [*self._cache, *command, *ends])
        return output

    def _step(self, output: str, rule: str, inputs: Sequence[str], command: Sequence[str]) -> None:
        line = subprocess.list2cmdline(command) if self._is_windows else shlex.join(command)
        paths = [each.replace("$", "$$").replace(" ", "$ ").replace(":", "$:") for each in inputs]
        self._steps[output] = (
            f"build {output}: {rule} {' '.join(paths)}\n  line = {line.replace('$', '$$')}\n"
        )

    def write(self) -> None:
        rules = {"compile": "  depfile = $out.d\n  deps = gcc\n", "msvc": "  deps = msvc\n", "link": ""}
        text = [
            f"rule {name}\n  command = $line\n  description = {name} $out\n{more}"
            for name, more in rules.items()
        ]
        # ninja starts them in this order, and a slow one that came last would leave the other cores idle.
        text += [self._steps[output] for output in sorted(self._steps, key=lambda name: "wgmma" not in name)]
        (self.folder / "build.ninja").write_text("".join(text), encoding="utf-8")

    def run(self, environ: Mapping[str, str]) -> None:
        if not shutil.which("ninja"):
            raise BuildError("building needs ninja: pip install ninja")
        self.write()
        # With relative paths ccache serves every checkout, though it takes -gencode for a debugging flag.
        sharing = {"CCACHE_BASEDIR": str(self._sources.parent), "CCACHE_NOHASHDIR": "1"}
        settings = {**sharing, **environ, "HIP_PLATFORM": "amd"}  # or hipcc hands its files to any nvcc
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        if subprocess.call(["ninja", f"-j{environ.get('MAX_JOBS') or cores}"], cwd=self.folder, env=settings):
            raise BuildError("the kernels did not compile; the compiler's messages are above")
