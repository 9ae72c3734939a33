"""A model as an opponent that never leaves the device."""

import torch
from torch import Tensor

from llmenv.games import noise
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer
from llmenv.policies.lm.player import ModelPlayer, MoveConstraint
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.static import StaticDecoder


class StaticPlayer(BasePlayer):
    """Makes the moves of a legal-only `player` in one batch of `games`, with fixed shapes.

    Its format must be written on the device, afresh for each move. It takes as many passes as the longest move can.
    """

    def __init__(self, player: ModelPlayer, games: Games) -> None:
        lexicon = player.generator.lexicon
        self.constraint = MoveConstraint(player.renderer.tokenize(games, lexicon.vocabulary))
        self.steps = lexicon.most_tokens
        self.decoder = StaticDecoder(player.model, len(games), self.constraint.format.width + self.steps)
        self.sampling = Sampling(player.model, lexicon, player.temperature, legal_only=True)
        self.sampling.compact = False

    @torch.no_grad()
    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        constraint, decoder = self.constraint, self.decoder
        tokens, count = constraint.restart()
        keep = torch.zeros_like(count)
        key = noise.mix(games.draw(), 2)
        rows = torch.arange(len(games), device=games.device)
        active = mask
        for _ in range(self.steps):
            decoder.edit(keep, count, tokens, active)
            features, _ = decoder.advance(tokens.shape[1])
            key = noise.mix(key, 1)
            token, _ = self.sampling.sample(features, rows, noise.uniform(key), *constraint.allowed())
            active = active & ~constraint.advance(token, active)
            keep, count, tokens = decoder.length, torch.ones_like(count), token[:, None]
        return constraint.moves
