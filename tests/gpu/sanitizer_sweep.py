"""Every kernel on small ragged problems; test_sanitizer.py runs this under compute-sanitizer."""

import torch

from kernels_py._plans import overriding
from support import DTYPES, GPU_PATHS, Layer, dequantize, every_plan, gemm

# M, K, N, group size, and the splits to run. The first laps the ring of stages, and in the last a
# block walks over several tiles.
CASES = [
    (35, 1280, 288, 128, (1, 3)),
    (131, 320, 96, 64, (1, 2)),
    (3, 77, 40, 77, (1,)),
    (5, 160, 72, 32, (2,)),
    (2120, 128, 32, 128, (1,)),
]


def main():
    calls = 0
    for m, k, n, group_size, splits in CASES:
        for dtype, scale_dtype in DTYPES.values():
            layer = Layer(k, n, group_size, "cpu", scale_dtype, exact=True)
            x = layer.small_integers(m, dtype)
            expected, inputs = layer.expected(x), [tensor.cuda() for tensor in (x, *layer.packed)]
            assert torch.equal(dequantize(*inputs[1:]).cpu(), layer.dense.to(scale_dtype))
            layer.device = torch.device("cuda")
            for override in GPU_PATHS.values():
                with overriding(override):
                    if layer.problem(m, dtype).obstacles()[override.loop]:
                        continue
                for plan in every_plan(layer, m, dtype, override):
                    if plan.splits in splits:
                        assert torch.equal(gemm(*inputs).cpu(), expected), plan
                        calls += 1
    print(f"{calls} matmuls matched")


if __name__ == "__main__":
    main()
