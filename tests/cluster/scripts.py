"""What the ranks of these tests run."""

from support.jobs import PLAIT

# Each rank ends with "rank R of W, local L, on M machines: SUM".
CENSUS = """
    x = flow.full((1 << 18,), rank + 1.0)
    flow.comm.all_reduce(x)
    assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), str(world_size))
    local, machines = flow.env.get_local_rank(), flow.env.get_node_size()
    line = f"rank {rank} of {world_size}, local {local}, on {machines} machines: {x[-1].item()}\\n"
    os.write(1, line.encode())
"""

# Exchanges numbers until there is a file named "stop".
LOOP = """
    flow.comm.barrier()
    print("ready", rank, os.getpid(), os.environ.get("PLAIT_RESTART_COUNT"), flush=True)
    while True:
        done = flow.tensor([float(os.path.exists("stop"))])
        flow.comm.all_reduce(done)
        if done.item():
            break
        time.sleep(0.05)
"""


def census_of(*node_sizes):
    world = sum(node_sizes)
    places = [local for size in node_sizes for local in range(size)]
    total = world * (world + 1) / 2
    return [
        f"rank {rank} of {world}, local {local}, on {len(node_sizes)} machines: {total}"
        for rank, local in enumerate(places)
    ]


def lines_of(*programs):
    """Of programs that must succeed."""
    assert [each.status for each in programs] == [0] * len(programs), [p.err for p in programs]
    return sorted(line for each in programs for line in each.out.splitlines())


def node(number, port, *flags, nodes=2, ranks=1, program=PLAIT):
    """The command of one node's launcher."""
    place = ["--nnodes", nodes, "--node_rank", number, "--master_port", port]
    return [program, "launch", *place, "-n", ranks, *flags]
