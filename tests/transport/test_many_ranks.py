"""Small collectives of more ranks than a message to each is good for."""

import collections
import re

RANKS, LOGARITHM = 11, 4

COLLECTIVES = """
    from plait import comm

    def parcel(sender, receiver, shape):
        return (flow.arange(6) + 100 * sender + 10_000 * receiver).reshape(2, 3).T[shape]

    def lists(tensors):
        return [each.tolist() for each in tensors]

    everybody = range(world_size)
    for late in 0, 7:
        if rank == late:
            time.sleep(0.2)
            open(f"came {late}", "w").close()
        comm.barrier()
        assert os.path.exists(f"came {late}")
    for shape in ..., (0, 0), slice(0):
        for root in 0, 6, 10:
            gathered = [None] * world_size
            comm.gather(parcel(rank, root, shape), gathered, root)
            if rank == root:
                assert lists(gathered) == lists(parcel(each, root, shape) for each in everybody)
            mine = parcel(0, 0, shape)
            comm.scatter(mine, [parcel(rank, each, shape) for each in everybody], root)
            assert mine.tolist() == parcel(root, rank, shape).tolist()
        entries = [parcel(rank, each, shape) for each in everybody]
        comm.all_to_all(entries, entries)
        assert lists(entries) == lists(parcel(each, rank, shape) for each in everybody)
    print("right", flush=True)

    # With as many bytes as the others, but in another shape, and passed on by rank 4.
    comm.barrier()
    comm.gather(flow.ones((2, 3) if rank == 5 else (3, 2)), [None] * world_size)
    comm.barrier()
"""


def test_they_are_right_take_few_links_and_find_a_rank_that_differs(jobs):
    job = jobs.launch(RANKS, COLLECTIVES, env={"GLOG_v": "1"})
    assert job.status == 1
    assert job.out.count("right") == RANKS, job.err
    links = collections.Counter(re.findall(r"rank (\d+) connects to", job.err))
    # A gather sends down the ranks, and the others send up.
    assert len(links) == RANKS and max(links.values()) < 2 * LOGARITHM
    assert "plait: ranks disagree" in job.err
    assert re.search(r"rank 5 .*gather.*\(2, 3\)", job.err), job.err
