"""Times a decoding step's storing and attention, with the plug-in's kernels and with vLLM's FlashAttention 3.

Both run in a CUDA graph, over enough layers that no cache stays in L2. Before each layer comes one of torch's
kernels, as Inductor's rotary kernel does in a model, and its time is included.
"""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from vllm._custom_ops import reshape_and_cache_flash
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from kernels_py._ops.paged_attention import paged_attention, store_paged
from kernels_py._tools.harness.timing import Recorder, race_us

PAGE, MOST_SPLITS, LONGEST, LAYERS = 16, 32, 65536, 8  # the first two are vLLM's defaults
# Query heads, KV heads and their size: Llama-3-8B, Qwen3-30B-A3B, Llama-3-70B on one of 8 GPUs, SmolLM2-1.7B.
HEADS = (32, 8, 128), (32, 4, 128), (8, 1, 128), (32, 32, 64)
CONTEXTS = {
    **{
        f"{batch} x {length}": [length] * batch
        for batch in (1, 4, 16, 24, 64)
        for length in (256, 1024, 4096)
    },
    "1 x 32768": [32768],
    "256 x 512": [512] * 256,
    **{f"{batch} up to 4096": random.Random(0).choices(range(1, 4096), k=batch) for batch in (8, 16, 64)},
    "31 x 256 and 32768": [256] * 31 + [32768],
}


def steps(heads: int, kv_heads: int, size: int, contexts: list[int]) -> list[list[Callable[[], None]]]:
    """Each layer's call, for the plug-in and for vLLM."""
    batch, lengths = len(contexts), torch.tensor(contexts, dtype=torch.int32)
    is_used = torch.arange(0, LONGEST, PAGE) < lengths[:, None]
    pages = int(is_used.sum())
    table = torch.zeros_like(is_used, dtype=torch.int32).masked_scatter(is_used, torch.randperm(pages).int())
    slots = PAGE * table[range(batch), (lengths - 1) // PAGE].long() + (lengths - 1) % PAGE
    joined = torch.randn(batch, heads + 2 * kv_heads, size).half()
    q, k, v = joined.split([heads, kv_heads, kv_heads], 1)
    out, one, starts = torch.empty_like(q), torch.ones(1), torch.arange(batch + 1, dtype=torch.int32)
    shared = {"cu_seqlens_q": starts, "causal": True, "num_splits": MOST_SPLITS}
    shared |= {"max_seqlen_q": 1, "max_seqlen_k": LONGEST}
    sizes = {"num_heads_q": heads, "num_heads_kv": kv_heads, "headdim": size, "page_size": PAGE}
    schedule = get_scheduler_metadata(batch, cache_seqlens=lengths, qkv_dtype=q.dtype, **sizes, **shared)

    def ours(cache: Tensor) -> None:
        joined.neg_()
        store_paged(k, v, cache.transpose(1, 2), slots)
        paged_attention(q, cache.transpose(1, 2), table, lengths, LONGEST, size**-0.5, 0.0, out)

    def theirs(cache: Tensor) -> None:
        joined.neg_()
        reshape_and_cache_flash(k, v, *cache.chunk(2, 3), slots, "auto", one, one)
        paged = {"seqused_k": lengths, "block_table": table, "scheduler_metadata": schedule}
        flash_attn_varlen_func(q, *cache.chunk(2, 3), out=out, fa_version=3, **paged, **shared)

    layer_bytes = pages * PAGE * kv_heads * size * 4
    count = max(LAYERS, min(256, (200 << 20) // layer_bytes))
    caches = torch.randn(count, pages, PAGE, kv_heads, 2 * size, dtype=torch.float16)
    return [[partial(side, cache) for cache in caches] for side in (ours, theirs)]


def main() -> None:
    torch.set_default_device("cuda")
    recorder = Recorder()
    print(f"{torch.cuda.get_device_name()}: microseconds for the plug-in / for vLLM")
    print("| Contexts |", " | ".join(map(str, HEADS)), "|")
    for name, contexts in CONTEXTS.items():
        cells = []
        for heads in HEADS:
            sides = steps(*heads, contexts)
            for calls in sides:
                calls[0]()
            cells.append("{:.1f} / {:.1f}".format(*race_us([recorder.record(calls) for calls in sides])))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
