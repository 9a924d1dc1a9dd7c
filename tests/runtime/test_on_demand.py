"""Which binary is loaded, and the cache of those compiled on demand. The real compile has its own file."""

import importlib.util
import multiprocessing
import os
import re
import time
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from kernels_py._runtime import devices, native, on_demand
from kernels_py._runtime.native import Extension
from kernels_py._runtime.tuning import table


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Its compiler writes a line to a journal, and loading a file only notes which."""
    journal = tmp_path / "journal"
    journal.touch()

    def compile_slowly(name, targets, path):
        with journal.open("a") as file:
            print(name, *targets, file=file)
        time.sleep(state.seconds)
        path.touch()

    def load(self, spec):
        self.module, self.is_built = spec.origin, True
        return self

    def set_up(installed, gpus, visible=None):
        """The driver names `GPUs`; once CUDA has started, torch names those that are `visible`."""
        spec = SimpleNamespace(origin="installed") if installed else None
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda name: spec if "kernels_py" in name else find_spec(name)
        )
        monkeypatch.setattr(native, "installed_architectures", lambda: installed and installed.split())
        monkeypatch.setattr(devices, "names", gpus.split)
        once_started = (gpus if visible is None else visible).split
        monkeypatch.setattr(torch.cuda, "init", lambda: monkeypatch.setattr(devices, "names", once_started))
        native._gpus_in_doubt.cache_clear()
        return native._choose("_exl_ext")

    state = SimpleNamespace(start=set_up, compiled=lambda: journal.read_text().splitlines(), seconds=0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.delenv(native.SWITCH)
    monkeypatch.setattr(on_demand, "_compile", compile_slowly)
    monkeypatch.setattr(Extension, "load", load)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    yield state
    native._gpus_in_doubt.cache_clear()


@pytest.mark.parametrize(
    ("installed", "gpus"),
    [
        ("sm_80", "sm_86"),
        ("compute_75", "sm_90"),
        ("sm_90a", ""),
        ("sm_90a", "sm_61"),
        ("sm_90a", "sm_86 sm_90"),
        ("gfx90a gfx942", "gfx942"),
    ],
)
def test_nothing_is_compiled_where_a_binary_fits(machine, installed, gpus):
    assert machine.start(installed, gpus).require() == "installed"
    assert machine.compiled() == []


@pytest.mark.parametrize(
    ("installed", "gpus", "target"),
    [(None, "sm_86", "sm_86"), ("sm_86", "sm_61 sm_90", "sm_90a"), ("sm_90a", "gfx1030", "gfx1030")],
)
def test_the_first_use_compiles_and_the_next_start_finds_it(machine, capsys, installed, gpus, target):
    extension = machine.start(installed, gpus)
    assert "the first call on a GPU, or `awq-kernels compile`, builds it" in extension.problem
    assert machine.compiled() == []
    path = extension.require()
    assert path.endswith(f"/{target}/_exl_ext.so")
    assert f"compiling exl_ext for {target}, which takes minutes" in capsys.readouterr().err
    assert extension.require() == machine.start(installed, gpus).module == path
    assert machine.compiled() == [f"_exl_ext {target}"]


def test_it_can_be_switched_off(machine, monkeypatch):
    monkeypatch.setenv(native.SWITCH, "0")
    with pytest.raises(RuntimeError, match="holds exl_ext for sm_86, not for sm_90; `awq-kernels compile`"):
        machine.start("sm_86", "sm_90").require()
    assert machine.compiled() == []


@pytest.mark.parametrize("switch", ["0", ""])
@pytest.mark.parametrize("installed", [None, "sm_90a"])
@pytest.mark.parametrize("named", ["", "sm_86 sm_90"], ids=["no-nvidia-smi", "a-hidden-GPU"])
def test_a_cached_binary_serves_whatever_the_driver_named(
    machine, monkeypatch, cli, switch, installed, named
):
    monkeypatch.setenv(native.SWITCH, switch)
    monkeypatch.setattr(
        "kernels_py._tools.compile.installed_architectures", lambda: installed and [installed]
    )
    machine.start(installed, named, visible="sm_86")
    assert cli("compile")[0] == 0
    assert machine.start(installed, named, visible="sm_86").require().endswith("/sm_86/_exl_ext.so")
    if installed:
        assert machine.start(installed, named, visible="sm_90").require() == "installed"
    assert len(machine.compiled()) == 6


def test_commands_load_a_cached_binary_and_compile_none(machine, monkeypatch, cli):
    machine.start(None, "sm_86").require()
    for visible, is_served in ("sm_86", True), ("sm_90", False):
        extension = machine.start(None, "", visible)
        monkeypatch.setattr("kernels_py._runtime.native.extensions", {"_exl_ext": extension})
        monkeypatch.setattr("kernels_py._tools.info.run", lambda _: 0)
        assert (cli("info")[0], extension.module is not None) == (0, is_served)
    assert len(machine.compiled()) == 1


def test_a_cached_binary_that_does_not_load_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(on_demand, "_compile", lambda name, targets, path: path.write_text("no binary"))
    path = on_demand.compile_once("_exl_ext", ["sm_86"])
    extension = Extension("kernels_py._exl_ext", None, False).load(native._spec_of("_exl_ext", path))
    with pytest.raises(RuntimeError, match=re.escape(f"Delete {path} to have it compiled again")):
        extension.require()


def test_the_tuning_table_asks_an_extension_that_is_loaded(machine, monkeypatch):
    build = {"platform": "CUDA", "toolkit": "13.0", "source_digest": "abc"}
    loaded = Extension("gptq", SimpleNamespace(build_info=lambda: build), True)
    monkeypatch.setattr(table, "extension_of_layout", {"gemm": machine.start(None, "sm_86"), "gptq": loaded})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A10")
    assert table.Target.of(torch.device("cuda")) == ("A10", "cuda13.0-abc")
    assert machine.compiled() == []


def test_a_gpu_that_is_too_old_starts_no_compile(machine):
    with pytest.raises(RuntimeError, match=r"needs compute capability 7\.5 or later"):
        machine.start(None, "sm_70").require()
    assert machine.compiled() == []


def test_other_sources_do_not_find_the_file(machine, monkeypatch):
    machine.start(None, "sm_86").require()
    monkeypatch.setattr(on_demand.manifest, "source_digest", lambda _: "changed")
    assert machine.start(None, "sm_86").module is None


def test_of_several_processes_one_compiles(machine):
    machine.seconds = 1
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=machine.start(None, "sm_86").require) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    assert machine.compiled() == ["_exl_ext sm_86"]


def test_a_killed_compile_holds_nobody_up(machine):
    machine.seconds = 60
    process = multiprocessing.get_context("fork").Process(target=machine.start(None, "sm_86").require)
    process.start()
    while process.is_alive() and not machine.compiled():
        time.sleep(0.01)
    process.kill()
    process.join()
    machine.seconds = 0
    assert os.path.exists(machine.start(None, "sm_86").require())
    assert len(machine.compiled()) == 2


def test_the_command_compiles_only_what_the_installed_build_lacks(machine, monkeypatch, cli):
    monkeypatch.setattr("kernels_py._tools.compile.installed_architectures", lambda: ["sm_86"])
    machine.start("sm_86", "sm_75 sm_89")
    status, out, _ = cli("compile")
    assert (status, len(machine.compiled())) == (0, 5)
    assert "awq_v2_ext: the installed build serves sm_89\n" in out
    assert machine.start("sm_86", "sm_75 sm_89").module.endswith("/sm_75,sm_89/_exl_ext.so")


def test_the_command_needs_gpus_or_their_names(machine, cli):
    machine.start(None, "")
    assert "name some with --architectures" in cli("compile")[2]
    assert (
        "--architectures: expected entries such as gfx942" in cli("compile", "--architectures", "gfx/..")[2]
    )
    assert cli("compile", "--architectures", "gfx1030")[0] == 0
    assert machine.start(None, "gfx1030").module.endswith("/gfx1030/_exl_ext.so")


def test_a_failure_names_its_cause_and_leaves_no_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "nowhere"))
    with pytest.raises(
        RuntimeError, match=r"compiling exl_ext failed: CUDA_HOME is .*nowhere.*_exl_ext\.log"
    ):
        on_demand.compile_once("_exl_ext", ["sm_86"])
    assert on_demand.find("_exl_ext", ["sm_86"]) is None


def test_gpus_are_named_without_starting_them(monkeypatch, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\nprintf '12.0\\n8.6\\n[N/A]\\n8.6\\n'")
    program.chmod(0o755)
    for node, version in enumerate((0, 90010, 110001)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(devices, "AMD_NODES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    assert devices.names() == ["sm_120", "sm_86"]
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION", raising=False)
    assert devices.names() == ["gfx1101", "gfx90a"]
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    assert devices.names() == ["gfx1030"]
