"""A fine-tuning step of transformers' GPT-2 under DDP. Arguments: model, batch, sequence."""

import json
import sys

import torch
import torch.distributed as dist
from timing import median_us, peak_resident_mib
from transformers import GPT2LMHeadModel

name, batch, sequence = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
# These are transformers' fastest settings on a CPU; its default GELU is not fused.
gpt = GPT2LMHeadModel.from_pretrained(
    name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False,
    activation_function="gelu_pytorch_tanh", attn_implementation="sdpa",
).train()  # fmt: skip
model = torch.nn.parallel.DistributedDataParallel(gpt, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
tokens = torch.randint(gpt.config.vocab_size, (batch // dist.get_world_size(), sequence))


def step():
    loss = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), tokens.flatten())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


time = median_us(step, 1, dist.barrier)
memory = torch.tensor(peak_resident_mib())
dist.all_reduce(memory, dist.ReduceOp.MAX)
if dist.get_rank() == 0:
    print(json.dumps({"step (ms)": time / 1e3, "peak memory a rank (MiB)": memory.item()}))
dist.destroy_process_group()
