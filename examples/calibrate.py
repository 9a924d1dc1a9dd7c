"""Calibrates a dense model to 4 bits with AutoRound, which loses less quality than `awq-kernels convert`.

    pip install auto-round
    python examples/calibrate.py HuggingFaceTB/SmolLM2-135M-Instruct text.txt calibrated

The text should be like what the model will read. On a GPU, raise --samples and --steps.
"""

import argparse
import shutil
from pathlib import Path

import torch
import transformers
from auto_round import AutoRound, SignRoundConfig

import kernels_py

LENGTH = 256  # tokens in a sample
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a dense model's hub name or folder, with a generation_config.json")
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("output", type=Path, help="a new folder; the checkpoint goes into a folder within it")
parser.add_argument("--group-size", type=int, default=64, help="inputs that share a scale (default: 64)")
parser.add_argument("--samples", type=int, default=32, help="to take from the text (default: 32)")
parser.add_argument("--steps", type=int, default=50, help="of tuning, for each block (default: 50)")
args = parser.parse_args()
if args.output.exists():
    parser.error(f"{args.output} exists already")

settings = Path(str(transformers.utils.cached_file(args.model, "generation_config.json")))
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids
if tokens.numel() < args.samples * LENGTH:
    parser.error(f"{args.text} has {tokens.numel()} tokens, too few for {args.samples} samples of {LENGTH}")
samples = [part[:, :LENGTH] for part in tokens.tensor_split(args.samples, dim=1)]

tuning = SignRoundConfig(bits=4, group_size=args.group_size, sym=False, iters=args.steps)
data = {"dataset": samples, "nsamples": len(samples), "seqlen": LENGTH, "batch_size": 2}
device = "cuda" if torch.cuda.is_available() else "cpu"
plain = {"trust_remote_code": False, "enable_torch_compile": False}  # AutoRound does both by default
quantizer = AutoRound(args.model, alg_configs=tuning, device_map=device, **data, **plain)
_, folder = quantizer.quantize_and_save(str(args.output), format="auto_awq")
shutil.copyfile(settings, Path(folder, settings.name))  # AutoRound's copy turns sampling on

model = kernels_py.load_model(folder)
print(tokenizer.decode(model.generate(samples[0][:, :32].to(model.device), max_new_tokens=32)[0]))
print(f"Saved in {folder}")
