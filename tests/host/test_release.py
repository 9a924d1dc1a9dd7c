"""The release scripts. Programs that need a toolkit or a real binary are replaced by what they print."""

import hashlib
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from wheel.wheelfile import WheelFile

from kernels_py import __version__

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts" / "release"

with pytest.MonkeyPatch.context() as importing:
    importing.syspath_prepend(SCRIPTS)
    import audit
    import cibuild
    import index
    import provision
    import pypi_wheel
    import smoke

LINUX = "cp310-abi3-manylinux_2_28_x86_64"
FROM_AMPERE = "sm_80.cubin sm_86.cubin sm_89.cubin sm_90a.cubin sm_100.cubin sm_120.cubin sm_120.ptx"
FROM_TURING = f"sm_75.cubin {FROM_AMPERE}"
EXTENSIONS = ["_awq_ext", "_awq_v2_ext", "_exl_ext", "_exlv2_ext", "_awq_ft_ext", "_tiled_ext"]


def write_wheel(folder, version, files=None, tags=LINUX):
    info = f"autoawq_kernels-{version}.dist-info"
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: autoawq-kernels\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tags}\n",
    }
    wheel = folder / f"autoawq_kernels-{version}-{tags}.whl"
    with WheelFile(wheel, "w") as archive:
        for name, text in {**(files or {}), **metadata}.items():
            archive.writestr(name, text)
    return wheel


def bundles(*names):
    return "".join(f"hipv4-amdgcn-amd-amdhsa--{name}\0" for name in names)


class Release:
    """A wheel that passes until a test spoils it. Each binary's text is the list of its code."""

    def __init__(self, folder):
        self.folder, self.toolkit, self.version, self.tags = folder, "cu128", f"{__version__}+cu128", LINUX
        self.code = dict.fromkeys(EXTENSIONS, FROM_TURING) | {"_awq_v2_ext": FROM_AMPERE}
        self.other_files, self.rpath, self.abi3_violation = {"kernels_py/_cpu_ext.abi3.so": ""}, "", ""
        self.sym_tag, self.libraries = "manylinux_2_28_x86_64", ["libtorch_cpu.so"]

    def execute(self, *command, capture):
        program = command[2] if command[0] == sys.executable else Path(command[0]).name
        if program == "abi3audit":
            return subprocess.CompletedProcess(command, bool(self.abi3_violation), "", self.abi3_violation)
        if program == "cuobjdump":
            printed = "".join(f"ELF file    1: x.abi3.1.{code}\n" for code in command[-1].read_text().split())
        elif program == "auditwheel":
            printed = json.dumps({"sym_tag": self.sym_tag, "external_libs": dict.fromkeys(self.libraries)})
        else:
            printed = f"{self.rpath}\n"
        return subprocess.CompletedProcess(command, 0, printed, "")

    def audit(self):
        files = {f"kernels_py/{name}.abi3.so": code for name, code in self.code.items()}
        audit.audit(self.toolkit, write_wheel(self.folder, self.version, files | self.other_files, self.tags))

    def fails(self, subject):
        with pytest.raises(SystemExit, match=f"fails its audit: {re.escape(subject)}$"):
            self.audit()


@pytest.fixture
def release(tmp_path, monkeypatch):
    release = Release(tmp_path)
    monkeypatch.setattr(audit, "execute", release.execute)
    monkeypatch.setattr(audit, "install_cuda", lambda toolkit: None)
    return release


def test_a_sound_wheel_passes_and_its_code_is_printed(release, capsys):
    release.audit()
    assert (
        "ok    _awq_v2_ext: sm_80 sm_86 sm_89 sm_90a sm_100 sm_120 compute_120\n" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("_awq_ext", FROM_AMPERE),
        ("_awq_v2_ext", FROM_TURING),
        ("_exl_ext", FROM_TURING.replace("90a", "90")),
        ("_exlv2_ext", FROM_TURING.removesuffix("sm_120.ptx")),
        ("_awq_ft_ext", FROM_TURING.replace("sm_120.cubin", "")),
    ],
)
def test_missing_or_extra_code_fails(release, name, code):
    release.code[name] = code
    release.fails(name)


@pytest.mark.parametrize(
    ("attribute", "value", "subject"),
    [
        ("version", f"{__version__}+cu130", "name"),
        ("version", __version__, "name"),
        ("version", "0.0.1+cu128", "name"),
        ("tags", "cp310-abi3-linux_x86_64", "name"),
        ("tags", "cp311-cp311-manylinux_2_28_x86_64", "name"),
        ("code", {"_awq_ext": FROM_TURING}, "binaries"),
        ("other_files", {"autoawq_kernels.libs/libamdhip64-0a1b.so.7": ""}, "binaries"),
        ("other_files", {}, "binaries"),
        ("rpath", "/project/build/lib", "RPATH"),
        ("sym_tag", "manylinux_2_31_x86_64", "auditwheel's tag"),
        ("sym_tag", "linux_x86_64", "auditwheel's tag"),
        ("libraries", ["libtorch_cpu.so", "libcudart.so.12"], "libraries outside manylinux"),
        ("abi3_violation", "PyCode_New is not in the stable ABI", "abi3audit --strict"),
    ],
)
def test_each_check_can_fail(release, attribute, value, subject):
    setattr(release, attribute, value)
    release.fails(subject)


@pytest.mark.parametrize(("size", "passes"), [(39_999_999, True), (40_000_000, False)])
def test_the_size_limit(tmp_path, size, passes):
    wheel = tmp_path / "large.whl"
    wheel.touch()
    os.truncate(wheel, size)
    assert {finding.subject: finding.passed for finding in audit.check_file("cu128", wheel)}["size"] == passes


def test_rocm_code_is_read_from_the_bundles_and_not_from_the_builds_description(release):
    release.toolkit, release.version = "rocm71", f"{__version__}+rocm71"
    release.libraries.append("libamdhip64.so.7")
    release.code = dict.fromkeys(EXTENSIONS, bundles("gfx90a", "gfx942", "gfx1100"))
    release.audit()
    release.code["_exl_ext"] = bundles("gfx90a", "gfx942") + "gfx90a,gfx942,gfx1100"
    release.fails("_exl_ext")


def fake_command(folder, loaded, status):
    lines = "".join(f"echo 'ok    kernels_py.{name} loads'\n" for name in loaded)
    (folder / "awq-kernels").write_text(f"#!/bin/sh\n{lines}exit {status}\n")
    (folder / "awq-kernels").chmod(0o755)
    return folder


def test_the_smoke_test_needs_success_and_every_extension(tmp_path):
    smoke.check(fake_command(tmp_path, [*EXTENSIONS, "_cpu_ext"], 0))
    with pytest.raises(SystemExit, match=r"did not load _tiled_ext$"):
        smoke.check(fake_command(tmp_path, [*EXTENSIONS[:-1], "_cpu_ext"], 0))
    with pytest.raises(SystemExit, match="status 1"):
        smoke.check(fake_command(tmp_path, [*EXTENSIONS, "_cpu_ext"], 1))


def asset(wheel):
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    return {"name": wheel.name, "browser_download_url": wheel.as_uri(), "digest": f"sha256:{digest}"}


def published(*assets, draft=False):
    return {"draft": draft, "assets": assets}


def test_pip_finds_an_earlier_release_in_its_toolkits_index(tmp_path):
    versions = "0.2.0+cu128", "0.1.0+cu128", "0.1.0+cu130"
    wheels = [write_wheel(tmp_path, version, tags="cp310-abi3-any") for version in versions]
    index.write_indexes([published(asset(wheel)) for wheel in wheels], tmp_path / "site")
    options = ["--no-deps", "--no-cache-dir", "--disable-pip-version-check", "--platform", "any"]
    source = ["--index-url", (tmp_path / "site" / "cu128").as_uri(), "--dest", tmp_path / "got"]
    pip = [sys.executable, "-m", "pip", "--isolated", "download", *options, *source, "autoawq-kernels<0.2"]
    # No configuration file may add an index on the network.
    subprocess.run(pip, check=True, env={**os.environ, "PIP_CONFIG_FILE": os.devnull})
    assert [path.name for path in (tmp_path / "got").iterdir()] == [wheels[1].name]


@pytest.mark.parametrize("plus", ["+", "%2B"])
def test_links_are_quoted_once_and_escaped(plus):
    link = {
        "name": "<a>&.whl",
        "browser_download_url": f'https://host.test/"1{plus}cu',
        "digest": "sha256:ab",
    }
    assert index.wheel_link(link, "10") == (
        '<a href="https://host.test/%221%2Bcu#sha256=ab" data-requires-python="&gt;=3.10">'
        "&lt;a&gt;&amp;.whl</a>"
    )


def test_a_wheel_without_a_digest_is_an_error():
    with pytest.raises(SystemExit, match=r"no SHA-256 digest for a\.whl"):
        index.wheel_link({"name": "a.whl", "digest": None}, "10")


def test_drafts_and_other_files_are_not_listed(tmp_path):
    others = [
        {"name": "autoawq_kernels-0.1.0.tar.gz"},
        {"name": "autoawq_kernels-0.0.7+cu118-cp310-cp310-x.whl"},
    ]
    draft = published(asset(write_wheel(tmp_path, "0.3.0+cu130")), draft=True)
    with pytest.raises(SystemExit, match="no published release has a wheel"):
        index.write_indexes([draft, published(*others)], tmp_path / "site")


def test_pypis_wheel_differs_only_in_its_version(tmp_path):
    wheel = write_wheel(tmp_path, "0.1.0+cu130", {"kernels_py/_awq_ext.abi3.so": "code"})
    pypi_wheel.strip_suffix(wheel, tmp_path / "pypi")
    with zipfile.ZipFile(tmp_path / "pypi" / f"autoawq_kernels-0.1.0-{LINUX}.whl") as copy:
        assert b"\nVersion: 0.1.0\n" in copy.read("autoawq_kernels-0.1.0.dist-info/METADATA")
        assert copy.read("kernels_py/_awq_ext.abi3.so") == b"code"


def test_only_cuda_13_goes_to_pypi(tmp_path):
    with pytest.raises(SystemExit, match=r"only \+cu130"):
        pypi_wheel.strip_suffix(write_wheel(tmp_path, "0.1.0+cu128"), tmp_path)


@pytest.mark.parametrize(("tag", "status"), [(f"v{__version__}", 0), (__version__, 1), ("v0.0.9", 1)])
def test_the_tag_must_name_the_version(tag, status):
    assert subprocess.run([sys.executable, SCRIPTS / "check_tag.py", tag]).returncode == status


def test_a_toolkit_is_installed_again_only_when_its_pins_change(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(provision, "ROOT", tmp_path)
    monkeypatch.setattr(provision, "run", lambda *command: commands.append(command))
    provision.prefix("cu128", tmp_path).mkdir(parents=True)
    provision.install_cuda("cu128")
    provision.install_cuda("cu128")
    assert len(commands) == 1
    monkeypatch.setitem(provision.PINS, "cu128", ("12.8.61", "12.8.57", "12.8.55"))
    provision.install_cuda("cu128")
    assert "cuda-nvcc-impl=12.8.61" in commands[1]


def test_the_container_gets_its_own_paths_and_the_hosts_micromamba(monkeypatch):
    monkeypatch.setattr(cibuild.shutil, "which", lambda name: f"/tools/{name}")
    script = f'PATH=/bin; {cibuild.environment("cu130")}; echo "$TOOLKIT $CUDA_HOME $PATH"'
    printed = subprocess.check_output(["sh", "-c", script], text=True)
    assert (
        printed
        == "cu130 /project/build/toolchains/cu130 /bin:/host/tools:/project/build/toolchains/cu130/bin\n"
    )
