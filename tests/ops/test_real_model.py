import copy
import pydoc_data.topics

import pytest
import torch

from kernels_py import QuantLinear, unpack
from support import BF16, FP16, relative_error

pytestmark = pytest.mark.model


def with_dense_layers(packed_model):
    model = copy.deepcopy(packed_model)
    for name, layer in packed_model.named_modules():
        if isinstance(layer, QuantLinear):
            codes, scales, zeros = (t.float() for t in unpack(layer.qweight, layer.scales, layer.qzeros))
            weights = (codes.unflatten(0, (len(scales), -1)) - zeros[:, None]) * scales[:, None]
            linear = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            linear.weight = torch.nn.Parameter(weights.flatten(0, 1).T)
            model.set_submodule(name, linear)
    return model.float()


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@torch.no_grad()
def test_smollm2_agrees_with_its_dequantized_twin(device, dtype, smollm2):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from kernels_py._pack_model import pack_model

    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=dtype).to(device)
    assert pack_model(model, 64) == (30 * 7, {})
    text = pydoc_data.topics.topics["objects"]
    length = 768 if device.type == "cuda" else 256
    tokens = (
        AutoTokenizer.from_pretrained(smollm2)(text, return_tensors="pt").input_ids[:, :length].to(device)
    )
    ours, dense = (
        m(tokens, labels=tokens, output_hidden_states=True) for m in (model, with_dense_layers(model))
    )
    perplexities = float(ours.loss.exp()), float(dense.loss.exp())
    hidden_error = relative_error(ours.hidden_states[-1], dense.hidden_states[-1])
    print(f"perplexity {perplexities[0]:.3f}, dense {perplexities[1]:.3f}; hidden error {hidden_error:.2%}")
    assert perplexities[1] < 60  # a model with scrambled weights is in the thousands
    assert perplexities[0] == pytest.approx(perplexities[1], rel=0.005)
    cache = model(tokens[:, :-1]).past_key_values
    decoded = model(tokens[:, -1:], past_key_values=cache, output_hidden_states=True).hidden_states[-1]
    assert relative_error(decoded, dense.hidden_states[-1][:, -1:]) < (0.01 if dtype == FP16 else 0.08)
    if dtype == FP16:  # bf16's own rounding, over 30 layers, is more than this
        assert hidden_error < 0.01
