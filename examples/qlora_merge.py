"""Trains a LoRA adapter on a quantized model, merges it, and saves a model that needs no adapter.

pip install peft
python examples/qlora_merge.py merged
"""

import argparse
import subprocess
import sys
import tempfile

import peft
import torch
from transformers import AutoConfig, AutoTokenizer

import kernels_py

TEXT = "The harbour of Quillhaven is guarded by a copper heron. Every spring, its bakers race their ovens."

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("output", help="the folder for the merged model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=8, help="of training (default: 8)")
args = parser.parse_args()

if hasattr(AutoConfig.from_pretrained(args.model), "quantization_config"):
    model = kernels_py.load_model(args.model)
else:  # round it to 4 bits first
    with tempfile.TemporaryDirectory() as rounded:
        subprocess.run([sys.executable, "-m", "kernels_py", "convert", args.model, rounded], check=True)
        model = kernels_py.load_model(rounded)
tokenizer = AutoTokenizer.from_pretrained(args.model)

# Adapted layers become dense in the merge, and the others stay packed. The last few blocks train quickest.
blocks = list(range(model.config.num_hidden_layers))[-4:]
lora = peft.LoraConfig(lora_alpha=32, target_modules=["o_proj", "down_proj"], layers_to_transform=blocks)
model = peft.get_peft_model(model, lora)
text = tokenizer(TEXT, return_tensors="pt").input_ids.to(model.device)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-3)
for step in range(args.steps):
    loss = model(text, labels=text).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.3f}")

model.merge_and_unload().save_pretrained(args.output)
tokenizer.save_pretrained(args.output)

merged = kernels_py.load_model(args.output)
prompt = tokenizer("The harbour of", return_tensors="pt").to(merged.device)
tokens = merged.generate(
    prompt.input_ids, attention_mask=prompt.attention_mask, max_new_tokens=12, do_sample=False
)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
