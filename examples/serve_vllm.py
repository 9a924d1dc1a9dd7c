"""Answers a batch of questions with vLLM, which needs a GPU.

    awq-kernels convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2-awq
    python examples/serve_vllm.py smollm2-awq

This is plain vLLM code: vLLM finds the plug-in by itself, and its log says which layers the kernels take.
`vllm serve smollm2-awq` does the same behind an HTTP server.
"""

import argparse

from vllm import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Why is the sky blue?"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a quantized chat model's hub name or folder")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.9, help="(default: 0.9)")
    parser.add_argument("--kv-cache-memory-bytes", type=int, help="(default: the rest of that share)")
    args = parser.parse_args()

    llm = LLM(
        args.model,
        max_model_len=512,
        max_num_seqs=4,
        gpu_memory_utilization=args.gpu_memory_utilization,
        kv_cache_memory_bytes=args.kv_cache_memory_bytes,
    )
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=64), use_tqdm=False)
    for question, result in zip(QUESTIONS, results, strict=True):
        print(f"> {question}\n{result.outputs[0].text}\n")


if __name__ == "__main__":  # vLLM's worker processes may import this file
    main()
