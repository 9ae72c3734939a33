import torch

from llmenv.policies.lm.forest import Forest

CPU = torch.device("cpu")


def test_a_rolled_back_attempt_is_a_branch_that_later_tokens_cannot_see():
    forest = Forest()
    places = [forest.edit(0, [7, 8]), forest.edit(2, [1]), forest.edit(1, [8]), forest.edit(2, [2])]
    assert places == [(0, 1), (0, 2), (0, 1), (0, 3)]
    trees = forest.stack([0], CPU)
    assert trees.tokens.tolist() == [[7, 8, 1, 2]]
    assert trees.positions.tolist() == [[0, 1, 2, 2]]
    assert trees.mask[0, 0].int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 1]]


def test_samples_of_one_prompt_share_it_but_long_games_do_not():
    forest = Forest()
    assert forest.edit(0, [7, 8]) == forest.edit(0, [7, 8]) == (0, 1)
    forest.edit(2, range(200))
    assert forest.edit(0, [7, 8]) == (1, 1)


def test_without_forks_a_branch_starts_a_new_chain():
    forest = Forest(forks=False)
    forest.edit(0, [7, 8, 1])
    assert forest.edit(2, [2]) == (1, 2)
    assert forest.stack([0, 1], CPU).mask is None


def test_batches_keep_to_the_budget():
    forest = Forest()
    for size in (10, 30, 9, 100, 28):
        forest.edit(0, [size] * size)
    assert forest.batches(range(5), 64) == [[3], [1, 4], [0, 2]]
