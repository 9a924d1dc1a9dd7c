"""An Inductor pass that gives the steps between the matmuls to this package's kernels.

Besides a launch, that saves the pause around each of Inductor's kernels, which ours cannot overlap.
"""

from typing import Any

from torch import fx
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from kernels_py._vllm import gates, nodes, norms, rotary


def enable(config: Any) -> bool:
    """Gives whether the pass will see the activations, in an engine with that VllmConfig."""
    compilation = config.compilation_config
    if compilation.mode.name == "NONE" or compilation.backend != "inductor":
        return False
    # In torch's own config, since vLLM may have copied its options by now. A user's pass keeps its place.
    if inductor_config.post_grad_custom_pre_pass is None:
        inductor_config.post_grad_custom_pre_pass = FuseSteps()
    held = compilation.inductor_compile_config.get(
        "post_grad_custom_pre_pass", inductor_config.post_grad_custom_pre_pass
    )
    is_opaque = any(compilation.is_custom_op_enabled(op) for op in ("silu_and_mul", "gelu_and_mul"))
    return isinstance(held, FuseSteps) and not is_opaque and config.lora_config is None


class FuseSteps(CustomGraphPass):
    def uuid(self) -> bytes:
        return get_hash_for_files((__file__, *(str(each.__file__) for each in (gates, nodes, norms, rotary))))

    def __call__(self, graph: fx.Graph) -> None:
        gates.fuse_gates(graph)
        rotary.fuse_rotations(graph)
        norms.fuse_norms(graph)
        graph.eliminate_dead_code()
