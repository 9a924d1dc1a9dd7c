"""Show versions, the build, the GPU, and the path that each function will take."""

import argparse
import importlib.metadata
import platform
from collections.abc import Iterable, Iterator, Sequence

import torch

from kernels_py import _vllm
from kernels_py._base.arguments import resolve_group_size
from kernels_py._nn.activations import FP8_LAYOUTS, obstacle_to_fp8
from kernels_py._runtime import cpu
from kernels_py._runtime.native import Extension, extension_of_layout, extensions, is_compiling_allowed
from kernels_py._runtime.plans import Problem
from kernels_py._runtime.tuning import table
from kernels_py._tools.harness import availability, options
from kernels_py._tools.harness.samples import SAMPLES, Gemm, Sample

ROWS = (1, 32, 1024)
EXPERTS = 8
# What needs no plan: the label, the extension and the functions.
FAMILIES = (
    ("routing", "_awq_ext", "topk_softmax, moe_alig_block_size"),
    ("elementwise", "_awq_ext", "layernorm_forward_cuda, rotary_embedding_neox, silu_and_mul"),
    ("attention", "_awq_ft_ext", "single_query_attention, decode_attention, KVCache"),
)
PLAIN = "plain PyTorch; the kernels need a CUDA device"
Line = tuple[str, str]


def run(arguments: argparse.Namespace) -> int:
    device = options.choose_device(arguments.device)
    if arguments.model:
        return _explain(arguments, device)
    k, n = arguments.shape
    group_size = resolve_group_size(arguments.group_size, k)
    layer = Problem(device, 1, k, n, group_size)
    for label, text in [
        *_installation(device),
        *_layouts(arguments.layouts, layer),
        *_other_functions(layer),
    ]:
        print(f"{label:<24} {text}".rstrip())
    return 0


def _explain(arguments: argparse.Namespace, device: torch.device) -> int:
    options.need_transformers("--model")
    from kernels_py._hf.decode.explain import explain
    from kernels_py._hf.load.load import load_model

    lines = list(
        explain(load_model(arguments.model, device=device, trust_remote_code=arguments.trust_remote_code))
    )
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        print(f"{label:<{width}}  {text}")
    return 0


def _installation(device: torch.device) -> Iterator[Line]:
    yield "autoawq-kernels", importlib.metadata.version("autoawq-kernels")
    yield "python", platform.python_version()
    yield "torch", torch.__version__
    for name, extension in extensions.items():
        yield from _labelled(name.lstrip("_"), _build_of(extension))
    yield "CPU", f"matmul kernels in {cpu.instruction_sets[-1]}" if cpu.module else cpu.ABSENCE
    for index in range(torch.cuda.device_count()):
        yield "GPU", options.describe_device(torch.device("cuda", index))
    if not torch.cuda.is_available():
        has_gpu_support = torch.version.cuda or torch.version.hip
        yield "GPU", "none found" if has_gpu_support else "none: this build of torch has no CUDA"
    yield "tuning table", _tuning_table(device)
    yield "vLLM", _vllm.verdict()
    yield "", ""


def _tuning_table(device: torch.device) -> str:
    path = table.location()
    try:
        rows = table.read(path)
    except (ValueError, OSError) as error:
        return f"will raise: {error}"
    if not rows:
        return f"none; `awq-kernels tune` writes {path}"
    if device.type != "cuda" or extension_of_layout["gemm"].module is None:
        return f"{path}: {len(rows)} rows, which only the GPU kernels use"
    own = [row.target for row in rows].count(table.Target.of(device))
    return f"{path}: {own} rows for this GPU and build, {len(rows) - own} ignored"


def _labelled(label: str, texts: Iterable[str]) -> Iterator[Line]:
    for number, text in enumerate(texts):
        yield "" if number else label, text


def _build_of(extension: Extension) -> Iterator[str]:
    if extension.module is None:
        yield f"no GPU kernels: {extension.problem}"
        return
    build = extension.module.build_info()
    yield f"{extension.module.__file__} (sources {build['source_digest']})"
    yield f"{build['platform']} {build['toolkit']}, compiled for {build['architectures'].replace(',', ' ')}"


def _layouts(names: Sequence[str], layer: Problem) -> Iterator[Line]:
    yield f"On {layer.device}", f"K = {layer.k}, N = {layer.n}, group size {layer.group_size}"
    for name in dict.fromkeys(names):
        kind = SAMPLES[name]
        yield from _labelled(name, [", ".join(kind.functions + kind.other_functions), *_paths(kind, layer)])


def _other_functions(layer: Problem) -> Iterator[Line]:
    grouped = f"grouped_gemm_forward, with M slots over {EXPERTS} such experts"
    yield from _labelled("experts", [grouped, *_paths(Gemm, layer._replace(experts=EXPERTS))])
    for label, name, functions in FAMILIES:
        extension = extensions[name]
        on_gpu = "CUDA kernels" if extension.module else _absent(extension)
        yield from _labelled(label, [functions, on_gpu if layer.device.type == "cuda" else PLAIN])
    yield "FP8 activations", _fp8_activations(layer)


def _fp8_activations(layer: Problem) -> str:
    if layer.device.type == "cuda" and (extension := extension_of_layout["gemm"]).module is None:
        return _absent(extension)
    try:
        obstacle = obstacle_to_fp8(layer.device, "gemm", layer.k, layer.n, layer.group_size)
    except RuntimeError as error:
        return f"will raise: {error}"
    return f"not here, because {obstacle}" if obstacle else f"on request, in {', '.join(FP8_LAYOUTS)}"


def _absent(extension: Extension) -> str:
    will_compile = extension.is_pending and is_compiling_allowed()
    return f"{'not compiled yet' if will_compile else 'will raise'}: {extension.problem}"


def _paths(kind: type[Sample], layer: Problem) -> list[str]:
    if reason := kind.misfit(layer.k, layer.n, layer.group_size):
        return [f"does not hold this layer: {reason}"]
    if layer.device.type != "cuda":
        chosen = cpu.instruction_set_for(kind.layout.name, layer.k, layer.n, layer.group_size)
        return [
            f"the CPU's kernel in {chosen}" if chosen else "plain PyTorch, which is far slower than a kernel"
        ]
    if (extension := extension_of_layout[kind.layout.name]).module is None:
        return [_absent(extension)]  # asking for its plans would compile it
    if reason := availability.why_unavailable(kind.layout.name, layer.device):
        return [f"will raise: {reason}"]
    try:
        return [
            f"{name}{text}"
            for name, dtype in options.DTYPES.items()
            for text in _plans(kind.problem(layer._replace(dtype=dtype)))
        ]
    except RuntimeError as error:
        return [f"will raise: {error}"]


def _plans(problem: Problem) -> Iterator[str]:
    obstacles = problem.obstacles()
    for m in ROWS:
        plan = problem._replace(m=m).plan()
        is_for_accuracy = plan.loop == "simt" and not obstacles["mma"]
        yield f", M = {m}: {plan}{', because so few weights must not be rounded' * is_for_accuracy}"
    for loop, obstacle in obstacles.items():
        if obstacle:
            yield f": not {loop}, because {obstacle}"
