"""What the compiler made of the kernels. No GPU is needed."""

import re
import shutil
import subprocess
import sys

import pytest

from kernels_py._build.manifest import EXTENSIONS, FOLDER, layouts_of, source_digest
from kernels_py._runtime import on_demand
from kernels_py._runtime.native import extensions, installed_architectures
from machine_code import NO_SCOREBOARD, cuobjdump, instructions
from support import ROOT


@pytest.fixture(scope="module", params=EXTENSIONS)
def extension(request):
    if not extensions[request.param].is_built:
        pytest.skip(extensions[request.param].problem)
    return extensions[request.param].require()


def architectures(extension):
    return extension.build_info()["architectures"].split(",")


def has_layouts(extension):
    return bool(layouts_of(extension.__name__.rpartition(".")[2]))


def test_was_built_from_this_checkout(extension):
    assert extension.build_info()["source_digest"] == source_digest(ROOT / FOLDER)


def test_the_wheel_holds_its_sources_and_says_what_it_was_compiled_for():
    assert source_digest(on_demand.SOURCES) == source_digest(ROOT / FOLDER)
    first = extensions["_awq_ext"]
    assert installed_architectures() == (architectures(first.require()) if first.is_built else None)


def test_holds_the_machine_code_that_it_reports(extension):
    assert set(re.findall(r"sm_\w+", cuobjdump(extension, "-lelf"))) == {
        a for a in architectures(extension) if a.startswith("sm_")
    }


def test_v2_has_code_for_ampere_and_later_only_and_the_rest_for_every_gpu():
    if not extensions["_awq_ext"].is_built:
        pytest.skip("built without a CUDA toolkit")
    built = {
        name: architectures(each.require()) if each.is_built else [] for name, each in extensions.items()
    }
    assert built["_awq_v2_ext"] == [name for name in built["_awq_ext"] if not name.endswith("_75")]
    assert built["_exl_ext"] == built["_exlv2_ext"] == built["_awq_ft_ext"] == built["_awq_ext"]


def known_spill(kernel, architecture, toolkit):
    """In bytes. ptxas fills the registers of the mma loop's two tallest tiles, and sometimes overshoots."""
    if not (tile := re.search(r"10mma_kernelI.*Li([56])EEE", kernel)):
        return 0
    if architecture in ("sm_100", "sm_120"):
        return {"5": 8, "6": 104}[tile[1]]
    return 8 if (tile[1], toolkit) == ("6", "12.8") and architecture.startswith("sm_8") else 0


def test_no_kernel_uses_local_memory_beyond_the_known_spills(extension):
    if not (machine_code := [name for name in architectures(extension) if name.startswith("sm_")]):
        pytest.skip("holds no machine code for NVIDIA's GPUs")
    main_kernel = "mma_kernel" if has_layouts(extension) else "attention_kernel"
    for architecture in machine_code:
        usage = cuobjdump(extension, "-res-usage", "-arch", architecture)
        kernels = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
        assert any(main_kernel in name for name, *_ in kernels)
        for name, stack, local in kernels:
            allowed = known_spill(name, architecture, extension.build_info()["toolkit"])
            assert int(stack) <= allowed, (architecture, name)
            assert local == "0", (architecture, name)


@pytest.fixture(scope="module")
def wgmma_kernels(extension, tmp_path_factory):
    if not has_layouts(extension):
        pytest.skip("has no matmul")
    if "sm_90a" not in architectures(extension):
        pytest.skip("not compiled for sm_90a")
    cuobjdump(extension, "-xelf", "sm_90a", cwd=(folder := tmp_path_factory.mktemp("cubins")))
    kernels = {}
    for file in folder.iterdir():
        # Disassembling is slow, and each main loop has files of its own.
        if not re.search(rb"10mma_kernel|11simt_kernel", file.read_bytes()):
            functions = cuobjdump(extension, "-sass", file=file).split("Function : ")
            kernels |= {text.split()[0]: text for text in functions if "GMMA" in text}
    assert kernels
    return kernels


def test_consumers_ask_only_for_registers_that_the_launch_has(extension, wgmma_kernels):
    """With fewer at launch than the source assumes, setmaxnreg would wait for ever."""
    at_launch = dict(
        re.findall(r"Function (\S+):\s+REG:(\d+)", cuobjdump(extension, "-res-usage", "-arch", "sm_90a"))
    )
    requests = {
        (int(at_launch[name]), int(asked, 16))
        for name, text in wgmma_kernels.items()
        for asked in re.findall(r"USETMAXREG.TRY_ALLOC\S* \w+, (\w+)", text)
    }
    assert {(88, 112), (168, 232)} <= requests
    assert requests <= {(88, 112), (168, 232), (80, 104), (80, 120), (80, 128), (128, 216), (128, 224)}


def test_wgmmas_are_not_serialized(wgmma_kernels):
    """ptxas may silently drain after every wgmma; the source does so once a stage at most."""
    for name, text in wgmma_kernels.items():
        drains = text.count("DEPBAR.LE gsb0, 0x0")
        if "QGMMA" in text:  # FP8 drains for each group, which may have a single wgmma
            assert re.search(r"QGMMA(?:(?!gsb0, 0x0).)*QGMMA", text, re.DOTALL), name
        else:
            assert 0 < 8 * drains <= text.count("HGMMA"), name


def test_no_stage_is_released_while_a_load_from_it_is_under_way(wgmma_kernels):
    """The next copy could come first. A load before a wgmma is that one's operand, or from the next stage."""
    releases = 0
    # With float16 sums, a stage's scales are loaded during the stage before.
    kernels = {name: text for name, text in wgmma_kernels.items() if ".F16.E4M3" not in text}
    for name, text in kernels.items():
        loading, is_ending_a_stage = NO_SCOREBOARD, False
        for each in instructions(text):
            if each.awaits >> loading & 1:
                loading = NO_SCOREBOARD
            if "LDS" in each.text and each.signals != NO_SCOREBOARD:
                loading = each.signals
            elif "gsb0" in each.text:
                is_ending_a_stage = "DEPBAR.LE gsb0, 0x0" in each.text
                loading = NO_SCOREBOARD if "GMMA" in each.text else loading
            elif "SYNCS.ARRIVE" in each.text and is_ending_a_stage:
                assert loading == NO_SCOREBOARD, name
                releases, is_ending_a_stage = releases + 1, False
    assert releases >= len(kernels)


def test_uses_only_pythons_stable_abi(extension):
    pytest.importorskip("abi3audit")
    command = [sys.executable, "-m", "abi3audit", "--strict", "--assume-minimum-abi3", "3.10"]
    subprocess.run([*command, extension.__file__], check=True)


@pytest.mark.skipif(not shutil.which("nm"), reason="needs binutils")
def test_uses_only_torchs_stable_abi_and_no_shared_cuda(extension):
    needed = subprocess.check_output(["nm", "-DCu", extension.__file__], text=True)
    assert "aoti_torch_" in needed
    assert re.findall(r" U (?:\S+ )*((?:c10|at|torch)::\S+|cu[A-Z]\w+|cuda\w+)", needed) == []
