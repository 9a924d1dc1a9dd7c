import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from kernels_py._build import architectures, cuda, flags, manifest, rocm, version
from kernels_py._build.compiling import Build
from kernels_py._build.errors import BuildError
from kernels_py._build.toolkit import Toolkit
from support import ROOT

NINJA = shutil.which("ninja", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
CUDA_13 = frozenset({75, 80, 86, 87, 89, 90, 100, 103, 120, 121})
CUDA, ROCM = Toolkit(Path(), "12.8", (), CUDA_13), Toolkit(Path(), "7.1", (), is_rocm=True)


def fake_toolkit(home, major, minor):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"""#!/bin/sh
if [ "$1" = --list-gpu-code ]; then printf 'sm_75\\nsm_90\\n'; exit; fi
echo '#$ _HERE_={home}/bin' >&2
echo '#$ LIBRARIES=  "-L{home}/lib/stubs" "-L{home}/lib"' >&2
echo '#$ gcc -D__CUDACC_VER_MAJOR__={major} -D__CUDACC_VER_MINOR__={minor} -D__CUDACC_VER_BUILD__=88' >&2
""")
    nvcc.chmod(0o755)
    return Toolkit(home, f"{major}.{minor}", (f"{home}/lib/stubs", f"{home}/lib"), frozenset({75, 90}))


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        (None, "sm_75,sm_80,sm_86,sm_89,sm_90a,sm_100,sm_120,compute_120"),
        (" ", "sm_75,sm_80,sm_86,sm_89,sm_90a,sm_100,sm_120,compute_120"),
        ("9.0", "sm_90a"),
        ("9.0a;9.0", "sm_90a"),
        ("9.0a+PTX", "sm_90a,compute_90"),
        ("8.6 7.5+PTX", "sm_75,compute_75,sm_86"),
        ("8.0, 12.0f;", "sm_80,sm_120"),
        ("compute_75", "compute_75"),
        ("8.6 compute_120", "sm_86,compute_120"),
        ("Ampere+PTX", "sm_80,sm_86,compute_86"),
    ],
)
def test_architecture_lists(arch_list, expected):
    assert ",".join(architectures.parse_cuda(arch_list, CUDA_13)) == expected


@pytest.mark.parametrize(
    ("environ", "gpus", "expected"),
    [
        ({}, ["sm_86", "sm_90"], "sm_86,sm_90a"),
        ({"TORCH_CUDA_ARCH_LIST": " "}, [], ""),
        ({"TORCH_CUDA_ARCH_LIST": "8.0"}, ["sm_90"], "sm_80"),
        ({"TORCH_CUDA_ARCH_LIST": "native", "CUDA_VERSION": "13.0"}, ["sm_90"], "sm_90a"),
        ({"TORCH_CUDA_ARCH_LIST": "all"}, ["sm_90"], None),
        ({"CUDA_VERSION": "13.0"}, [], None),
        ({"PYPI_BUILD": "1"}, ["sm_90"], None),
        ({}, ["sm_130"], None),
    ],
)
def test_a_build_is_for_this_machine_unless_told_otherwise(environ, gpus, expected):
    chosen = architectures.choose_cuda(architectures.cuda_list(environ), gpus, CUDA_13)
    assert architectures.serves_all_of_nvidia(chosen) if expected is None else ",".join(chosen) == expected


def test_only_the_wider_variants_of_the_cpus_kernels_need_more_than_x86_64(tmp_path):
    with mock.patch("platform.machine", return_value="x86_64"):
        commands = commands_of(tmp_path, ["sm_90a"])
    assert {name for name, line in commands.items() if " -m" in line} == {
        "host/cpu/avx2.o",
        "host/cpu/avx512.o",
    }
    with mock.patch("platform.machine", return_value="aarch64"):
        assert not any(" -m" in line for line in commands_of(tmp_path, ["sm_90a"]).values())


def test_the_default_list_stops_where_the_toolkit_does():
    assert ",".join(architectures.parse_cuda(None, {70, 75, 80, 90})) == "sm_75,sm_80,sm_90a,compute_90"


@pytest.mark.parametrize(
    ("arch_list", "message"),
    [("7.0;8.0", "7.5 or later, got 7.0"), ("sm_80", "got 'sm_80'"), ("9.9", "cannot compile for 9.9")],
)
def test_bad_architecture_lists(arch_list, message):
    with pytest.raises(BuildError, match=message):
        architectures.parse_cuda(arch_list, CUDA_13)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, ["gfx90a", "gfx942", "gfx1100"]),
        ("gfx1201 gfx90a:xnack-;gfx11-generic,gfx1201", ["gfx1201", "gfx90a:xnack-", "gfx11-generic"]),
    ],
)
def test_any_gfx_name_passes_through(text, expected):
    assert architectures.parse_rocm(text) == expected
    device = flags.device(ROCM, Path(), expected)
    assert [flag for flag in device if "arch=" in flag] == [f"--offload-arch={name}" for name in expected]


@pytest.mark.parametrize("text", ["9.0", "gfx90a$(id)"])
def test_other_names_do_not(text):
    with pytest.raises(BuildError, match="PYTORCH_ROCM_ARCH: expected entries such as gfx942"):
        architectures.parse_rocm(text)


@pytest.mark.parametrize(
    ("code", "served", "not_served"),
    [
        ("sm_80", "sm_80 sm_86 sm_89", "sm_75 sm_90 gfx90a"),
        ("sm_86", "sm_86 sm_89", "sm_80"),
        ("sm_90a", "sm_90", "sm_89 sm_100"),
        ("sm_100", "sm_100 sm_103", "sm_110 sm_120"),
        ("compute_80", "sm_80 sm_90 sm_130", "sm_75 gfx942"),
        ("gfx90a:xnack-", "gfx90a", "gfx908 sm_90"),
        ("gfx10-3-generic", "gfx1030 gfx1036", "gfx1010 gfx1100"),
    ],
)
def test_which_gpus_run_which_code(code, served, not_served):
    gpus = f"{served} {not_served}".split()
    assert [gpu for gpu in gpus if architectures.serves([code], gpu)] == served.split()


def test_the_default_list_serves_every_gpu():
    default = architectures.parse_cuda(None, CUDA_13)
    assert architectures.serves_all_of_nvidia(default)
    assert not architectures.serves_all_of_nvidia(default[1:])
    assert not architectures.serves_all_of_nvidia(default[:-1])


def commands_of(folder, targets, sources=ROOT / manifest.FOLDER, toolkit=CUDA, **options):
    """By output, for a build of every extension."""
    build = Build(toolkit, sources, folder)
    for name in manifest.EXTENSIONS:
        build.add(name, targets, **options)
    build.add_cpu()
    build.write()
    return dict(re.findall(r"build (\S+): .*\n  line = (.*)", (folder / "build.ninja").read_text()))


@pytest.mark.parametrize(("toolkit", "target"), [(CUDA, "sm_90a"), (ROCM, "gfx942")])
def test_a_changed_source_changes_no_command_and_only_the_modules_files(tmp_path, toolkit, target):
    sources, folder = shutil.copytree(ROOT / manifest.FOLDER, tmp_path / "sources"), tmp_path / "build"
    before = commands_of(folder, [target], sources, toolkit)
    for file in folder.glob("generated/*"):
        os.utime(file, (0, 0))
    with (sources / "ops/norm.cu").open("a") as norm:
        norm.write("// a comment\n")
    assert commands_of(folder, [target], sources, toolkit) == before
    assert {file.stem for file in folder.glob("generated/*") if file.stat().st_mtime} == {
        *manifest.EXTENSIONS,
        manifest.CPU_EXTENSION,
    }


def headers_of(source, folder):
    text = source.read_text()
    found = {folder / name for name in re.findall(r'#include "(.*)"', text)}
    return found.union(*(headers_of(each, folder) for each in found if each.parent.name != "layouts"))


def test_no_kernel_includes_the_planner_and_the_engine_names_no_layout():
    folder = ROOT / manifest.FOLDER
    for kernel in *folder.rglob("*.cu"), *folder.rglob("*.cuh"), *folder.glob("layouts/*"):
        assert not {"plan.h", "cost.h", "dispatch.h"} & {each.name for each in headers_of(kernel, folder)}, (
            kernel
        )
    structs = "|".join(layout.class_name for layout in manifest.LAYOUTS.values())
    assert [file.name for file in folder.glob("matmul/*") if re.search(structs, file.read_text())] == []


@pytest.mark.parametrize(
    ("targets", "has_all_tiles", "expected"),
    [
        (["sm_90a"], False, {"sm_90a": "mma simt wgmma wgmma_fp8"}),
        (["sm_90a"], True, {"sm_90a": "mma mma_older simt wgmma wgmma_fp8"}),
        (["sm_80"], False, {"sm_80": "mma mma_older simt"}),
        (
            ["sm_80", "sm_90a"],
            False,
            {"sm_80": "mma_older", "sm_80+sm_90a": "mma simt", "sm_90a": "wgmma wgmma_fp8"},
        ),
        (["gfx942"], True, {"gfx942": "simt"}),
    ],
)
def test_each_architecture_gets_the_main_loops_that_it_runs(tmp_path, targets, has_all_tiles, expected):
    outputs = " ".join(commands_of(tmp_path, targets, has_all_tiles=has_all_tiles))
    found = set(re.findall(r"(\S+)/gptq_(\w+)\.cu", outputs))
    assert found == {(folder, loop) for folder, loops in expected.items() for loop in loops.split()}


def test_a_developer_may_build_only_some_layouts(tmp_path):
    outputs = commands_of(tmp_path, ["sm_90a"], layouts=manifest.parse_layouts("gptq, gemv"))
    assert {name for name in outputs if "wgmma.cu" in name} == {
        f"sm_90a/{stem}_wgmma.cu.o" for stem in ("gptq", "awq_gemv")
    }
    with pytest.raises(BuildError, match=r"AWQ_KERNELS_LAYOUTS: expected any of gemm, gemv, .* got 'awq'"):
        manifest.parse_layouts("awq")


@pytest.mark.skipif(not (shutil.which("c++") and NINJA), reason="needs ninja and a C++ compiler")
def test_paths_with_spaces_and_dollars_reach_the_compiler_through_ccache(tmp_path, monkeypatch):
    (tools := tmp_path / "tools").mkdir()
    (tools / "ccache").write_text(f'#!/bin/sh\necho "$1" >>{tmp_path}/calls\nexec "$@"\n')
    (tools / "ccache").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CXX", raising=False)
    sources, folder = shutil.copytree(ROOT / manifest.FOLDER, tmp_path / "a $b c"), tmp_path / "d $e"
    commands_of(folder, ["sm_80"], sources)
    for _ in range(2):
        subprocess.run([NINJA, "host/attention/plan.cpp.o"], cwd=folder, check=True)
    assert (tmp_path / "calls").read_text() == "c++\n"


def test_gencode_flags():
    nvcc = flags.device(CUDA, Path(), architectures.parse_cuda("9.0+PTX", CUDA_13))
    gencode = [flag for flag in nvcc if "gencode" in flag]
    assert gencode == ["-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_90,code=compute_90"]


def test_windows_gets_nothing_of_gccs():
    with mock.patch("sys.platform", "win32"):
        targets = architectures.parse_cuda("9.0", CUDA_13)
        host, device = flags.host(CUDA, Path(), Path()), flags.device(CUDA, Path(), targets)
        link = flags.libraries(CUDA, Path("a b"))
    assert targets == ["sm_90"]
    assert all(flag.startswith(("/", "-D", "-I")) for flag in host[1:])
    assert {flag.partition("=")[2][0] for flag in device if "Xcompiler" in flag} == {"/"}
    assert link[0] == f"/LIBPATH:{Path('a b', 'lib')}"
    assert [flag for flag in link if not flag.startswith("/")] == ["torch_cpu.lib", "cudart_static.lib"]


def test_nvccs_account_of_itself_on_windows():
    found = cuda.parse_toolkit(
        '#$ _HERE_=C:/CUDA 13/bin\r\n#$ LIBRARIES=  "/LIBPATH:C:/CUDA 13/lib/x64"\r\n'
        "cl.exe -D__CUDACC_VER_MAJOR__=13 -D__CUDACC_VER_MINOR__=0",
        "sm_75\r\n",
    )
    assert found == Toolkit(Path("C:/CUDA 13"), "13.0", ("C:/CUDA 13/lib/x64",), frozenset({75}))


def test_rocm_is_found_and_named(tmp_path):
    home = tmp_path / "rocm"
    with pytest.raises(BuildError, match=r"needs .*hipcc; install ROCm's HIP SDK, or set ROCM_HOME"):
        rocm.find({}, home)
    (home / "bin").mkdir(parents=True)
    (home / "bin" / "hipcc").touch(0o755)
    (home / "include" / "hip").mkdir(parents=True)
    (home / "include" / "hip" / "hip_version.h").write_text(
        "#define HIP_VERSION_MAJOR 7\n#define HIP_VERSION_MINOR 2\n#define HIP_VERSION_PATCH 26015\n"
    )
    for environ in {"ROCM_HOME": str(home)}, {"ROCM_PATH": str(home)}, {"PATH": str(home / "bin")}:
        found = rocm.find(environ, tmp_path)
        assert (found.home, found.tag) == (home, "rocm72")
    for text in "7.1", "7.1.1", "71", "711", "rocm7.1":
        assert rocm.find({"ROCM_VERSION": text}, home).tag == "rocm71"
    with pytest.raises(BuildError, match="ROCM_VERSION: expected a version"):
        rocm.find({"ROCM_VERSION": "latest"}, home)


def test_rocm_is_used_for_its_torch_or_when_asked_for():
    assert rocm.is_wanted({}, True)
    assert rocm.is_wanted({"ROCM_VERSION": "7.1"}, False)
    assert not rocm.is_wanted({"ROCM_PATH": "/opt/rocm", "ROCM_VERSION": ""}, False)


@pytest.mark.parametrize("text", ["12.8", "12.8.1", "128", "cu128", " 12.8\n"])
def test_cuda_version_spellings(text):
    assert cuda.parse_version(text) == "12.8"


def test_a_wrapper_on_path_leads_to_the_real_toolkit(tmp_path):
    real = fake_toolkit(tmp_path / "a toolkit", 13, 0)
    wrapper = tmp_path / "nvcc"
    wrapper.write_text(f'#!/bin/sh\nexec "{real.home}/bin/nvcc" "$@"\n')
    wrapper.chmod(0o755)
    assert cuda.find({"PATH": str(tmp_path)}, tmp_path) == real


def test_cuda_home_and_cuda_version_select_a_toolkit(tmp_path):
    new, old = fake_toolkit(tmp_path / "cuda", 13, 0), fake_toolkit(tmp_path / "cuda-12.8", 12, 8)
    on_path = {"PATH": str(new.home / "bin")}
    assert cuda.find({}, tmp_path) == new
    assert cuda.find(on_path | {"CUDA_VERSION": "128"}, tmp_path) == old
    assert cuda.find(on_path | {"CUDA_HOME": str(old.home)}, tmp_path) == old
    with pytest.raises(BuildError, match=r"asks for 12\.6, but the toolkit in .* is 13\.0"):
        cuda.find(on_path | {"CUDA_VERSION": "12.6"}, tmp_path)


def test_no_toolkit_is_an_error_only_when_one_is_asked_for(tmp_path):
    assert cuda.find({}, tmp_path) is None
    assert cuda.find({"CUDA_VERSION": "13.0.1"}, tmp_path) is None  # runtime-only images set it
    for environ, message in [
        ({"PYPI_BUILD": "1"}, "needs a CUDA toolkit"),
        ({"CUDA_HOME": str(tmp_path)}, "does not exist"),
        ({"CUDA_VERSION": "latest"}, "expected a version"),
    ]:
        with pytest.raises(BuildError, match=message):
            cuda.find(environ, tmp_path)


def test_an_old_toolkit_is_passed_over_or_refused(tmp_path):
    on_path = {"PATH": str(fake_toolkit(tmp_path / "old", 11, 8).home / "bin")}
    with pytest.raises(BuildError, match=r"need CUDA 12\.8 or later, but the toolkit in .* is 11\.8"):
        cuda.find(on_path, tmp_path)
    new = fake_toolkit(tmp_path / "cuda", 13, 0)
    assert cuda.find(on_path, tmp_path) == new


def test_an_nvcc_that_fails_is_quoted():
    with pytest.raises(BuildError, match="gcc: No such file"):
        cuda.parse_toolkit("gcc: No such file or directory", "")


def test_versions():
    assert version.full_version(ROCM, {}) == "0.2.0+rocm71"
    assert version.full_version(CUDA, {}) == "0.2.0+cu128"
    assert version.full_version(CUDA, {"PYPI_BUILD": "0"}) == "0.2.0+cu128"
    assert version.full_version(CUDA, {"PYPI_BUILD": "1"}) == "0.2.0"
    assert version.full_version(CUDA, {}, is_sdist=True) == "0.2.0"
    assert version.full_version(None, {}) == "0.2.0+cpu"


def test_every_source_is_compiled_once(tmp_path):
    folder = ROOT / manifest.FOLDER
    on_disk = [str(path) for path in folder.rglob("*") if path.suffix in (".cu", ".cpp")]
    compiled = re.findall(r" -c (\S+)", " ".join(commands_of(tmp_path, ["sm_90a"]).values()))
    on_disk += [str(folder / manifest.CPU_KERNELS)] * (len(flags.instruction_sets()) - 1)
    assert sorted(each for each in compiled if each.startswith(str(folder))) == sorted(on_disk)


def test_the_digest_follows_headers(tmp_path):
    header = tmp_path / manifest.FOLDER / "a.cuh"
    header.parent.mkdir()
    header.write_text("1")
    before = manifest.source_digest(header.parent)
    header.write_text("2")
    assert manifest.source_digest(header.parent) != before
