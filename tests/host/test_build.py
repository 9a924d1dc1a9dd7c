from collections import Counter
from pathlib import Path

import pytest

from kernels_py._build import flags, manifest, toolkit, version
from kernels_py._build.toolkit import BuildError
from support import ROOT

CUDA_13 = frozenset({75, 80, 86, 87, 89, 90, 100, 103, 120, 121})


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
    return toolkit.Toolkit(
        home, f"{major}.{minor}", (f"{home}/lib/stubs", f"{home}/lib"), frozenset({75, 90})
    )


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
        ("Ampere+PTX", "sm_80,sm_86,compute_86"),
    ],
)
def test_architecture_lists(arch_list, expected):
    assert flags.describe(flags.parse_targets(arch_list, CUDA_13)) == expected


def test_the_default_list_stops_where_the_toolkit_does():
    assert flags.describe(flags.parse_targets(None, {70, 75, 80, 90})) == "sm_75,sm_80,sm_90a,compute_90"


@pytest.mark.parametrize(
    ("arch_list", "message"),
    [("7.0;8.0", "7.5 or later, got 7.0"), ("sm_80", "got 'sm_80'"), ("9.9", "cannot compile for 9.9")],
)
def test_bad_architecture_lists(arch_list, message):
    with pytest.raises(BuildError, match=message):
        flags.parse_targets(arch_list, CUDA_13)


def test_a_changed_source_changes_both_compilers_commands():
    before, after = (flags.compile_flags([], "13.0", digest) for digest in "ab")
    assert before["nvcc"] != after["nvcc"]
    assert before["cxx"] != after["cxx"]


def test_gencode_flags():
    nvcc = flags.compile_flags(flags.parse_targets("9.0+PTX", CUDA_13), "13.0", "a")["nvcc"]
    gencode = [flag for flag in nvcc if "gencode" in flag]
    assert gencode == ["-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_90,code=compute_90"]


@pytest.mark.parametrize("text", ["12.8", "12.8.1", "128", "cu128", " 12.8\n"])
def test_cuda_version_spellings(text):
    assert toolkit.parse_version(text) == "12.8"


def test_a_wrapper_on_path_leads_to_the_real_toolkit(tmp_path):
    real = fake_toolkit(tmp_path / "a toolkit", 13, 0)
    wrapper = tmp_path / "nvcc"
    wrapper.write_text(f'#!/bin/sh\nexec "{real.home}/bin/nvcc" "$@"\n')
    wrapper.chmod(0o755)
    assert toolkit.find({"PATH": str(tmp_path)}, tmp_path) == real


def test_cuda_home_and_cuda_version_select_a_toolkit(tmp_path):
    new, old = fake_toolkit(tmp_path / "cuda", 13, 0), fake_toolkit(tmp_path / "cuda-12.8", 12, 8)
    on_path = {"PATH": str(new.home / "bin")}
    assert toolkit.find({}, tmp_path) == new
    assert toolkit.find(on_path | {"CUDA_VERSION": "128"}, tmp_path) == old
    assert toolkit.find(on_path | {"CUDA_HOME": str(old.home)}, tmp_path) == old
    with pytest.raises(BuildError, match=r"asks for 12\.6, but the toolkit in .* is 13\.0"):
        toolkit.find(on_path | {"CUDA_VERSION": "12.6"}, tmp_path)


def test_no_toolkit_is_an_error_only_when_one_is_asked_for(tmp_path):
    assert toolkit.find({}, tmp_path) is None
    assert toolkit.find({"CUDA_VERSION": "13.0.1"}, tmp_path) is None  # runtime-only images set it
    for environ, message in [
        ({"PYPI_BUILD": "1"}, "needs a CUDA toolkit"),
        ({"CUDA_HOME": str(tmp_path)}, "does not exist"),
        ({"CUDA_VERSION": "latest"}, "expected a version"),
    ]:
        with pytest.raises(BuildError, match=message):
            toolkit.find(environ, tmp_path)


def test_an_old_toolkit_is_passed_over_or_refused(tmp_path):
    on_path = {"PATH": str(fake_toolkit(tmp_path / "old", 11, 8).home / "bin")}
    with pytest.raises(BuildError, match=r"need CUDA 12\.8 or later, but the toolkit in .* is 11\.8"):
        toolkit.find(on_path, tmp_path)
    new = fake_toolkit(tmp_path / "cuda", 13, 0)
    assert toolkit.find(on_path, tmp_path) == new


def test_an_nvcc_that_fails_is_quoted():
    with pytest.raises(BuildError, match="gcc: No such file"):
        toolkit.parse_toolkit("gcc: No such file or directory", "")


def test_versions():
    cuda = toolkit.Toolkit(Path(), "12.8", (), CUDA_13)
    assert version.full_version(cuda, {}) == "0.1.0+cu128"
    assert version.full_version(cuda, {"PYPI_BUILD": "0"}) == "0.1.0+cu128"
    assert version.full_version(cuda, {"PYPI_BUILD": "1"}) == "0.1.0"
    assert version.full_version(cuda, {}, is_sdist=True) == "0.1.0"
    assert version.full_version(None, {}) == "0.1.0+cpu"


def test_each_source_but_the_shared_ones_is_compiled_into_one_extension():
    folder = ROOT / manifest.FOLDER
    on_disk = [
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.suffix in (".cu", ".cpp")
    ]
    copies = Counter(source for name in manifest.EXTENSIONS for source in manifest.sources(name))
    shared = dict.fromkeys(manifest.ENGINE, 4) | dict.fromkeys(manifest.COMMON, 5)
    assert copies == dict.fromkeys(on_disk, 1) | shared
    assert not any(source.startswith("instances/") for source in shared)


def test_the_digest_follows_headers(tmp_path):
    header = tmp_path / manifest.FOLDER / "a.cuh"
    header.parent.mkdir()
    header.write_text("1")
    before = manifest.source_digest(tmp_path)
    header.write_text("2")
    assert manifest.source_digest(tmp_path) != before
