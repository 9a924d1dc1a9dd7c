"""Scores and continues prompts in vLLM's engine, with its default compiler and CUDA graphs.

python engine_run.py JOB RESULT

The result has each short prompt twice: first as vLLM takes prompts, and then as it decodes.
"""

import sys

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from kernels_py._vllm import attention


def quantized_methods(model):
    return {type(each.quant_method).__name__ for each in model.modules() if hasattr(each, "quant_method")}


def noting_captures(op, captured):
    def call(*arguments):
        captured.append(torch.cuda.is_current_stream_capturing())
        op(*arguments)

    return call


def score(llm, job):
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
    return torch.tensor(tokens), torch.tensor(logprobs)


def run(job):
    limits = {
        "max_model_len": 320,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 512,
        "enable_prefix_caching": False,
    }
    memory = {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.05}
    attention.paged_attention = noting_captures(attention.paged_attention, captured := [])
    llm = LLM(job["folder"], skip_tokenizer_init=True, **limits | memory | job["options"])
    passes = [score(llm, job)]
    if job["tokens"].shape[1] < limits["max_model_len"]:
        # A token at a time, they take the graphs and the attention of decoding.
        llm.llm_engine.engine_core.engine_core.scheduler.scheduler_config.long_prefill_token_threshold = 1
        passes.append(score(llm, job))
    tokens, logprobs = map(torch.cat, zip(*passes, strict=True))
    return {
        "tokens": tokens,
        "logprobs": logprobs,
        "methods": llm.apply_model(quantized_methods)[0],
        "has_our_attention": any(captured),
    }


if __name__ == "__main__":
    torch.save(run(torch.load(sys.argv[1])), sys.argv[2])
