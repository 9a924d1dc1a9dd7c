"""Holds a conversation with a quantized model, on the GPU if there is one. Ctrl-D ends it.

awq-kernels convert HuggingFaceTB/SmolLM2-135M-Instruct smollm2-awq
python examples/chat.py smollm2-awq
"""

import argparse

from transformers import AutoTokenizer, TextStreamer

import kernels_py

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a quantized chat model's hub name or folder")
parser.add_argument("--max-new-tokens", type=int, default=256, help="in each reply (default: 256)")
args = parser.parse_args()

model = kernels_py.load_model(args.model)
tokenizer = AutoTokenizer.from_pretrained(args.model)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

history: list[dict[str, str]] = []
while True:
    try:
        history.append({"role": "user", "content": input("> ")})
    except EOFError:
        break
    inputs = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs.to(model.device), max_new_tokens=args.max_new_tokens, streamer=streamer)
    reply = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    history.append({"role": "assistant", "content": reply})
