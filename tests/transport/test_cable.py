"""What a cable between two machines carries, as their kernels count it."""

import sys

from support.machines import IPV4

COLLECTIVES = """
    import numpy as np
    from plait import comm, nn

    def on_cable():
        comm.barrier()
        [row] = [row.split() for row in open("/proc/self/net/dev") if "cable:" in row]
        comm.barrier()
        return int(row[1]) + int(row[9])

    def all_reduce(mine, parts):
        comm.all_reduce(mine)
        return mine, parts.sum(0)

    def broadcast(mine, parts):
        comm.broadcast(mine, 3)
        return mine, parts[3]

    def reduce(mine, parts):
        comm.reduce(mine, 1)
        return mine, parts.sum(0) if rank == 1 else parts[rank]

    def all_gather(mine, parts):
        gathered = [None] * world_size
        comm.all_gather(gathered, mine[0])
        return flow.stack(gathered), parts[:, 0]

    def reduce_scatter(mine, parts):
        comm.reduce_scatter(mine[0], list(mine))
        return mine[0], parts.sum(0)[rank]

    def replicate(mine, parts):
        return mine.to_global(everyone, B).to_local(), parts[0]

    class Sum(nn.Graph):
        def build(self, x):
            return x.to_global(sbp=S(1)).to_global(sbp=B)

    def graph(mine, parts):
        return Sum()(mine.to_global(everyone, P)).to_local(), parts.sum(0)

    for width in 3, 1 << 18:
        parts = np.random.default_rng(0).integers(99, size=(5, 5, width), dtype=np.int32)
        for call in all_reduce, broadcast, reduce, all_gather, reduce_scatter, replicate, graph:
            before = on_cable()
            found, expected = call(flow.tensor(parts[rank]), parts)
            assert np.array_equal(found.numpy(), expected), call
            crossed = on_cable() - before
            if rank == 0 and width > 3:
                print(call.__name__, round(crossed / parts[0].nbytes))
"""


def start(jobs, machines, ranks, **settings):
    """The ranks are dealt out to the two machines in turn."""
    job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": IPV4[0], "MASTER_PORT": "29500"} | settings
    return [
        jobs.start(
            *machines.on(rank % 2), sys.executable, "train.py", env=job | {"RANK": str(rank)}
        )
        for rank in range(ranks)
    ]


def test_each_byte_crosses_once(jobs, machines):
    jobs.write(COLLECTIVES)
    ranks = start(jobs, machines, 5)
    assert [each.status for each in ranks] == [0] * 5, [each.err for each in ranks]
    assert dict(line.split() for line in ranks[0].out.splitlines()) == {
        "all_reduce": "2",
        "broadcast": "1",
        "reduce": "1",
        "all_gather": "1",
        "reduce_scatter": "1",
        "replicate": "1",
        "graph": "2",
    }


def test_a_data_link_that_falls_silent_ends_the_job(jobs, machines):
    addresses = ["10.78.0.1", "10.78.0.2"]
    machines.connect("fast", addresses)
    jobs.write("""
        ones(4).sum().item()
        print("ready", flush=True)
        while True:
            ones(4).sum().item()
            time.sleep(0.01)
    """)
    ranks = start(jobs, machines, 2, PLAIT_HEARTBEAT_SECONDS="5", PLAIT_INTERFACE="fast")
    for each in ranks:
        each.await_lines("ready", 1)
    for number in 0, 1:
        machines.run(
            number, f"ip neigh replace {addresses[1 - number]} lladdr 02:00:00:00:00:99 dev fast"
        )
    assert [each.status for each in ranks] == [1, 1]
    assert "has lost its connection to rank" in ranks[0].err + ranks[1].err
