"""One rank under torchrun. It saves what test_parallel.py judges. The arguments are a device and a folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import kernels_py
from checkpoints import some_tokens
from kernels_py._formats.weights import Weights


def run_model(folder, device):
    copied, copied_to = [], Weights.copied_to
    Weights.copied_to = lambda self, to: (copied.append(self.k * self.n), copied_to(self, to))[1]
    try:
        model = kernels_py.load_model(folder, device=device, tensor_parallel=True)
    except ValueError as error:
        return str(error)
    finally:
        Weights.copied_to = copied_to
    tokens = some_tokens(device)
    embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
    model(inputs_embeds=embedded).logits.float().square().sum().backward()
    with torch.no_grad():
        result = {
            "logits": model(tokens).logits,
            "generated": model.generate(tokens, max_new_tokens=4, do_sample=False),
            "sampled": model.generate(tokens, max_new_tokens=4, do_sample=True),
            "gradient": embedded.grad,
            "copied": sum(copied),
            "vocabulary": len(model.get_input_embeddings().weight),
        }
    try:
        model.save_pretrained(folder.with_name(f"saved-{dist.get_rank()}"))
    except RuntimeError as error:
        result["saving"] = str(error)
    return result


def run_layers(first, second, x):
    x.requires_grad_()
    y = kernels_py.RowParallelLinear(second)(kernels_py.ColumnParallelLinear(first)(x))
    gathered = kernels_py.ColumnParallelLinear(first, gather_output=True)(x)
    (y.sum() + gathered.square().sum()).backward()
    return y.detach(), gathered.detach(), x.grad


def main(device, root):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    results = {
        folder.name: run_model(folder / "packed", device)
        for folder in sorted(root.glob("*/"))
        if folder.is_dir()
    }
    results["layers"] = run_layers(*torch.load(root / "layers.pt", device, weights_only=False))
    torch.save(results, root / f"rank-{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
