"""A small language model, trained eagerly or as a graph with any mix of options."""

import numpy as np

import plait as flow
from plait import nn
from plait.nn import functional as F
from plait.nn.graph import GraphModule
from plait.sbp import broadcast, split

VOCABULARY, WIDTH, BATCH, LENGTH = 37, 16, 12, 5


def beside(x, weight):
    return x.to_global(weight.placement) if x.is_global else x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = beside(x, self.up.weight)
        h = self.norm(x)
        h = F.scaled_dot_product_attention(h, h, h, is_causal=True)
        return x + F.dropout(self.down(F.gelu(self.up(h))), 0.1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.table.weight, std=0.3)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))

    def forward(self, tokens):
        last = self.blocks[-1].up.weight
        logits = F.linear(self.blocks(self.table(tokens)), beside(self.table.weight, last))
        return F.cross_entropy(logits.transpose(1, 2), beside(tokens.flip(1), last))


def lay_out(model, mesh, options):
    """`mesh` has the axes (stage, data, tensor). Returns the layout of the batch."""
    stages = [flow.placement("cpu", ranks) for ranks in mesh]
    columns, rows = (broadcast, split(0)), (broadcast, split(1))
    rules = {"up.*": columns, "down.weight": rows} if "tp" in options else {}
    flow.shard(model.table, stages[0])
    for number, block in enumerate(model.blocks):
        flow.shard(block, stages[number * len(stages) // 4], rules)
    return {"placement": stages[0], "sbp": (split(0), broadcast)}


def start():
    flow.manual_seed(0)
    model = Model()
    groups = [{"params": model.parameters(), "clip_grad_max_norm": 0.5}]
    optimizer = flow.optim.AdamW(groups, lr=0.01, eps=1e-4)
    return model, optimizer, flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)


def batches(count=10):
    return np.random.default_rng(0).integers(VOCABULARY, size=(count, BATCH, LENGTH))


def eager_losses(micro_batches):
    """On this rank alone, with local tensors."""
    model, optimizer, scheduler = start()
    flow.manual_seed(1)
    losses = []
    for batch in batches():
        optimizer.zero_grad()
        parts = [model(flow.tensor(part)) for part in np.split(batch, micro_batches)]
        (sum(parts) / micro_batches).backward()
        optimizer.step()
        scheduler.step()
        losses.append([part.item() for part in parts])
    return np.array(losses)


class Step(nn.Graph):
    def __init__(self, model, optimizer, scheduler=None):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer, lr_sch=scheduler)

    def build(self, *inputs):
        loss = self.model(*inputs)
        loss.backward()
        return loss


def configured(options, disabled=()):
    """The graph, and the layout of its batch."""
    model, optimizer, scheduler = start()
    sizes = [2 if name in options else 1 for name in ("pp", "dp", "tp")]
    if any(name.startswith("zero") for name in options):
        sizes[1] = 2
    layout = lay_out(model, np.arange(np.prod(sizes)).reshape(sizes), options)
    graph = Step(model, optimizer, scheduler)
    graph.config.disable_passes(*disabled)
    if "accumulate" in options:
        graph.config.set_gradient_accumulation_steps(4)
    for stage in (1, 2, 3):
        if f"zero{stage}" in options:
            graph.config.enable_zero(stage=stage, shard_min_size=32)
    for dtype in (flow.float16, flow.bfloat16):
        if dtype.name in options:
            graph.config.enable_amp(dtype=dtype)
            graph.set_grad_scaler(flow.amp.GradScaler(1024))
    for block in graph.model.blocks:
        block.to(GraphModule).activation_checkpointing = "checkpoint" in options
    return graph, layout


def graph_losses(options, disabled=()):
    graph, layout = configured(options, disabled)
    flow.manual_seed(1)
    return np.array(
        [graph(flow.tensor(batch, **layout)).numpy().reshape(-1) for batch in batches()]
    )


class Forward(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model, self.builds = model, 0

    def build(self, *args):
        self.builds += 1
        return self.model(*args)
