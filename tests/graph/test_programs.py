"""The random programs of the eager tests, with their views, writes and gradients, as graphs."""

import plait as flow
from support.on_ranks import as_test, scenario
from support.programs import Program, assert_same_results


class Traced(Program):
    """Takes the constants and leaves that an eager run made, since a graph cannot make them."""

    def __init__(self, seed, placement, made):
        self.made = iter(made)
        super().__init__(seed, placement)

    def constant(self, array):
        if self.placement is not None:
            self.layout_for(array.ndim)
        return next(self.made)


class Remembering(Program):
    def __init__(self, seed, placement):
        self.made = []
        super().__init__(seed, placement)

    def constant(self, array):
        self.made.append(super().constant(array))
        return self.made[-1]


def check_programs(placement, seeds):
    for seed in seeds:
        eager = Remembering(seed, placement)
        eager.run()
        before = [leaf.numpy().copy() for leaf in eager.leaves]

        def build(seed=seed, eager=eager):
            program = Traced(seed, placement, eager.made)
            program.take_steps()
            program.backward()
            return program.pool

        graph = flow.nn.Graph.trace(build)
        graph.add_optimizer(flow.optim.SGD(eager.leaves, lr=1))
        results = [x.numpy() for x in graph()]
        grads = [old - leaf.numpy() for old, leaf in zip(before, eager.leaves, strict=True)]
        expected = Program(seed).run()
        unused = [0 * old for old in [*results, *before]]
        expected = [zero if x is None else x for x, zero in zip(expected, unused, strict=True)]
        assert_same_results(results + grads, expected, seed)


def test_on_local_tensors():
    check_programs(None, range(100))


@scenario(4)
def on_global_tensors():
    for ranks, first_seed in [([0, 1, 2, 3], 0), ([[0, 1], [2, 3]], 1000), ([3, 1, 0], 2000)]:
        check_programs(flow.placement("cpu", ranks), range(first_seed, first_seed + 200))


test_scenario = as_test(__file__)
