"""Driving a token env by hand, and reading back what a model would see."""

from unittest.mock import patch

import torch

import llmenv
from llmenv.games import Games
from llmenv.games.game import NO_MOVE
from tests.support.models import tokenizer


def make(game="chess", tokens=None, *, compact=True, **options):
    """`llmenv.make` with a character tokenizer. `compact=False` gives the fixed shapes that a GPU runs."""
    with patch("llmenv.factory.Games", lambda *args, **given: Games(*args, **given | {"compact": compact})):
        return llmenv.make(game, tokenizer() if tokens is None else tokens, **options)


class Scripted:
    """An opponent that plays the given moves in turn, and resigns when they run out."""

    def __init__(self, *moves):
        self.moves = list(moves)

    def __call__(self, games, mask):
        if not (self.moves and mask.any()):
            return torch.full_like(games.played, NO_MOVE)
        legal = games.game.legal(games.state, games.game.max_legal)
        return legal[:, games.game.list_moves(games.state)[0].index(self.moves.pop(0))]


class Table:
    """An env, with each row's context rebuilt from the edits in its observations."""

    def __init__(self, env):
        self.env, self.vocabulary = env, env.format.reader.lexicon.vocabulary
        self.contexts = [[] for _ in range(len(env.games))]
        self.see(env.reset())

    def see(self, td):
        self.td = td
        for context, keep, tokens, count in zip(self.contexts, td["keep"], td["tokens"], td["count"], strict=True):
            assert 0 <= keep <= len(context)
            context[keep:] = tokens[:count].tolist()
        return td

    def step(self, action):
        action = torch.as_tensor(action).expand(len(self.contexts)).clone()
        return self.see(self.env.step(self.td.copy().set("action", action))["next"])

    def type(self, text):
        """Write the text on every row. Returns the last step's output."""
        for token in self.vocabulary.encode([text])[0]:
            self.step(token)
        return self.td

    def say(self, text):
        """Write the text and then EOS."""
        self.type(text)
        return self.step(self.vocabulary.eos)

    def text(self, row=0):
        return self.vocabulary.tokenizer.decode(self.contexts[row], skip_special_tokens=True)


class Sloppy:
    """A token policy that spells random legal moves, but slips now and then. Rows do not share randomness."""

    def __init__(self, env, seeds=None, slips=0.08):
        self.legal, self.size, self.slips = llmenv.policies.RandomLegal(env), env.action_spec.space.n, slips
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds or range(len(env.games))]

    def __call__(self, td):
        draws = torch.stack([torch.rand(2, generator=generator) for generator in self.generators])
        return td.set(
            "action", torch.where(draws[:, 0] < self.slips, (draws[:, 1] * self.size).long(), self.legal(td)["action"])
        )


def rollout(env, steps, policy=None):
    return env.rollout(steps, policy or Sloppy(env), break_when_any_done=False)


def flags(td, *names):
    """The first row's entries, as plain numbers."""
    return tuple(td[name][0].item() for name in names)
