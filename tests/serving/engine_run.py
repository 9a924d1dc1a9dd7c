"""Scores and continues prompts in vLLM's engine, with its default compiler and CUDA graphs.

python engine_run.py JOB RESULT
"""

import sys

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def quantized_methods(model):
    return {type(each.quant_method).__name__ for each in model.modules() if hasattr(each, "quant_method")}


def run(job):
    # Prompts go through in short runs, so that graphs compute them too.
    limits = {
        "max_model_len": 320,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 8,
        "enable_prefix_caching": False,
    }
    memory = {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.05}
    llm = LLM(job["folder"], skip_tokenizer_init=True, **limits | memory | job["options"])
    greedy = SamplingParams(
        temperature=0, max_tokens=16, ignore_eos=True, logprobs=0, prompt_logprobs=0, detokenize=False
    )
    prompts = [{"prompt_token_ids": row} for row in job["tokens"].tolist()]
    outputs = llm.generate(
        prompts, greedy, lora_request=job["adapter"] and LoRARequest("a", 1, job["adapter"])
    )
    tokens = [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in outputs]
    steps = [[*each.prompt_logprobs[1:], *each.outputs[0].logprobs] for each in outputs]
    logprobs = [
        [step[token].logprob for step, token in zip(row, ids[1:], strict=True)]
        for row, ids in zip(steps, tokens, strict=True)
    ]
    return {
        "tokens": torch.tensor(tokens),
        "logprobs": torch.tensor(logprobs),
        "methods": llm.apply_model(quantized_methods)[0],
    }


if __name__ == "__main__":
    torch.save(run(torch.load(sys.argv[1])), sys.argv[2])
