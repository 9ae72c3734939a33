import torch

from llmenv.policies.lm.trie import PrefixTrie

CPU = torch.device("cpu")


def test_a_rolled_back_attempt_is_a_branch_that_later_tokens_cannot_see():
    trie = PrefixTrie()
    places = [trie.edit(0, [7, 8]), trie.edit(2, [1]), trie.edit(1, [8]), trie.edit(2, [2])]
    assert places == [(0, 1), (0, 2), (0, 1), (0, 3)]
    trees = trie.stack([0], CPU)
    assert trees.tokens.tolist() == [[7, 8, 1, 2]]
    assert trees.positions.tolist() == [[0, 1, 2, 2]]
    assert trees.mask[0, 0].int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 1]]


def test_samples_of_one_prompt_share_it_but_long_games_do_not():
    trie = PrefixTrie()
    assert trie.edit(0, [7, 8]) == trie.edit(0, [7, 8]) == (0, 1)
    trie.edit(2, range(200))
    assert trie.edit(0, [7, 8]) == (1, 1)


def test_without_forks_a_branch_starts_a_new_chain():
    trie = PrefixTrie(forks=False)
    trie.edit(0, [7, 8, 1])
    assert trie.edit(2, [2]) == (1, 2)
    assert trie.stack([0, 1], CPU).mask is None


def test_batches_keep_to_the_budget():
    trie = PrefixTrie()
    for size in (10, 30, 9, 100, 28):
        trie.edit(0, [size] * size)
    assert trie.batches(range(5), 64) == [[3], [1, 4], [0, 2]]
