from host_program import needs_compiler, run_program


@needs_compiler
def test_an_old_gpu_or_driver_is_told_what_to_install(tmp_path):
    volta, turing, ampere, *drivers = run_program(tmp_path, "advice_test.cpp").decode().splitlines()
    assert "needs a GPU of compute capability 7.5 (T4, RTX 20) or later, and this one has 7.0" in volta
    assert "install triton" in volta
    assert turing.startswith(
        "awq_v2_ext needs a GPU of compute capability 8.0 or later, and this one has 7.5."
    )
    assert ampere == "runs"
    assert [line.removeprefix("this build of autoawq-kernels is for CUDA ") for line in drivers] == [
        "13.0, and the NVIDIA driver is for CUDA 12.4. "
        "Install the +cu128 wheel, or a driver for CUDA 13.0 or later",
        "13.0, and the NVIDIA driver is for CUDA 11.8. Install a driver for CUDA 13.0 or later",
        "12.8, and the NVIDIA driver is for CUDA 12.2. Install a driver for CUDA 12.8 or later",
        "12.8, and no NVIDIA driver was found",
    ]
