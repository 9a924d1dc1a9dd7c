"""Calls of `generate`, and their logits' error against a dense twin's."""

import torch

from checkpoints import CACHE, VOCABULARY

# Of one token's logits, as for the quantizers' files.
TOLERANCES = {torch.float16: 0.006, torch.bfloat16: 0.04}
DETAILED = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
STOCK = {"disable_compile": True}


def padded_prompt(device, paddings=(0, 5, 1), length=12):
    tokens = torch.randint(1, VOCABULARY - 4, (len(paddings), length)).to(device)
    mask = (torch.arange(length) >= torch.tensor(paddings)[:, None]).long().to(device)
    return {"input_ids": tokens * mask, "attention_mask": mask}


def continued(prompt, sequences, paddings=None, length=4):
    """The inputs of a chat's next turn. Its `paddings` become holes."""
    new = padded_prompt(sequences.device, paddings or [0] * len(sequences), length)
    earlier = {"input_ids": sequences, "attention_mask": mask_of(prompt, sequences)}
    return {name: torch.cat([earlier[name], new[name]], 1) for name in new}


def mask_of(prompt, sequences):
    mask = prompt["attention_mask"]
    return torch.nn.functional.pad(mask, (0, sequences.shape[1] - mask.shape[1]), value=1)


@torch.no_grad()
def errors_of(twin, prompt, result):
    """Of each sequence at each step."""
    mask, logits = mask_of(prompt, result.sequences), torch.stack(result.logits, 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = twin(result.sequences, attention_mask=mask, position_ids=positions, use_cache=False).logits
    expected = expected[:, prompt["input_ids"].shape[1] - 1 : -1]
    assert logits.shape == expected.shape
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1)


def turn(model, twin, prompt, cache=None, tokens=9, share=1.0, **options):
    """Holds `share` of the steps to the tolerance. In an MoE a near tie may route the others otherwise."""
    given = {} if cache is None else {CACHE: cache}
    result = model.generate(**prompt, max_new_tokens=tokens, **DETAILED | options, **given)
    assert errors_of(twin, prompt, result).quantile(share) < TOLERANCES[model.dtype]
    return result


def assert_as_stock(model, **options):
    """The same tokens, unless the first that differs was within rounding of the best."""
    got = model.generate(**options)
    scored = model.generate(**options, **STOCK, output_scores=True, return_dict_in_generate=True)
    if not got.equal(expected := scored.sequences):
        width = min(got.shape[1], expected.shape[1])
        step, row = (got[:, :width] != expected[:, :width]).T.nonzero()[0]
        scores = scored.scores[step - expected.shape[1]][row]
        assert scores.max() - scores[got[row, step]] < 0.01
    return got
