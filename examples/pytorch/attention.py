"""A PyTorch job that lets plait move its shards. Run: torchrun --nproc-per-node 2 attention.py

Each rank has some of a sequence's tokens, but attention needs them all. plait trades the split by
tokens for a split by heads and back, at sizes that the ranks do not divide.
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

import plait as flow

HEADS, TOKENS, WIDTH = 5, 67, 16
BY_HEADS, BY_TOKENS = flow.sbp.split(0), flow.sbp.split(1)


def move(shard: torch.Tensor, source: flow.sbp.sbp, target: flow.sbp.sbp) -> torch.Tensor:
    """This rank's shard in another layout. Only the move itself copies, and gradients stop here."""
    whole = flow.from_dlpack(shard.detach()).to_global(
        flow.placement.all(shard.device.type), source
    )
    return torch.from_dlpack(whole.to_global(sbp=target).to_local())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="(default: cpu)")
    kind = parser.parse_args().device
    try:
        placement = flow.placement.all(kind)
    except RuntimeError as reason:
        parser.error(str(reason))
    device = f"cuda:{flow.cuda.current_device()}" if kind == "cuda" else kind

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # The whole input is here only so that the result can be checked.
    inputs = torch.randn(3, HEADS, TOKENS, WIDTH)
    dist.broadcast(inputs, src=0)
    inputs = inputs.to(device)
    shards = inputs.tensor_split(ranks, dim=2)[rank]  # plait cuts as tensor_split does.

    query, key, value = (move(each, BY_TOKENS, BY_HEADS) for each in shards)
    output = move(scaled_dot_product_attention(query, key, value), BY_HEADS, BY_TOKENS)

    expected = scaled_dot_product_attention(*inputs).tensor_split(ranks, dim=1)[rank]
    error = (output - expected).abs().max().cpu()
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if rank == 0:
        for sbp in BY_TOKENS, BY_HEADS:
            print(flow.Layout((HEADS, TOKENS, WIDTH), placement, sbp))
        print(f"largest difference from one process: {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
