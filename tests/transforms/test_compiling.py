import torch

from llmenv.transforms.compiling import compile_method


class Doubler:
    def double(self, x):
        return 2 * x


def test_objects_and_variants_do_not_share_the_limit_on_recompiles():
    def compiled(variant):
        return compile_method(Doubler().double, variant, backend=lambda graph, _: graphs.append(0) or graph.forward)

    graphs = []
    shared = compiled(lambda: size)
    for size in range(2, 12):  # Dynamo allows eight.
        for function in (shared, shared, compiled(tuple)):
            assert function(torch.ones(size)).sum() == 2 * size
    assert len(graphs) == 20
