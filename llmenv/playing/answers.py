"""The texts that the env accepts in one position, and how likely a model is to write each."""

from typing import NamedTuple

import torch
from torch import Tensor

from llmenv.games.starts import Starts
from llmenv.playing.reading import legal_codes
from llmenv.policies.lm.forest import Forest
from llmenv.policies.lm.sampling import Sampling
from llmenv.transforms.lexicon import Lexicon

_BUDGET = 2048  # Tokens in one pass.


class Candidate(NamedTuple):
    """A legal move, and the probability of writing it at the first try."""

    move: str
    """As people read it."""
    plain: str
    probability: float


class Answers:
    """Unlike the env's mask, this knows every token that ends a move, and the suffixes that a move has earned."""

    def __init__(self, position: Starts, lexicon: Lexicon, notation: str | None) -> None:
        game, codes = position.game, legal_codes(position)
        marks = game.expand(position.state, torch.tensor([codes])).mark.tolist()
        self._lexicon, self._game, self._marks = lexicon, game, dict(zip(codes, marks, strict=True))
        self._enders = set() if lexicon.closer else set(lexicon.vocabulary.enders)
        self._codes = {
            lexicon.lead + game.notation(notation).spell(code, mark) + lexicon.closer: code
            for code, earned in self._marks.items()
            for mark in range(earned + 1)
        }

    def ends(self, written: str, token: int) -> bool:
        """Whether `token` only ends the move, and adds nothing to it."""
        return token in self._enders and (bool(written) or token == self._lexicon.vocabulary.eos)

    def allows(self, written: str, token: int) -> bool:
        """Whether the `written` part of an answer can still be a legal move after `token`."""
        if self.ends(written, token):
            return written in self._codes
        lead, closer, piece = self._lexicon.lead, self._lexicon.closer, self._lexicon.vocabulary.pieces[token]
        if not piece:
            return False
        if not closer:
            return any(answer.startswith(written + piece) for answer in self._codes)
        moves = (answer.removeprefix(lead).removesuffix(closer) for answer in self._codes)
        return any(_fits((written + piece).lstrip(), move, closer.lstrip()) for move in moves)

    @torch.no_grad()
    def rank(self, sampling: Sampling, context: list[int]) -> list[Candidate]:
        """Every legal move, likeliest first. Only the tokenizer's own way of splitting a text is counted."""
        spellings = self._lexicon.vocabulary.encode(list(self._codes))
        prefixes = list(dict.fromkeys(tuple(tokens[:n]) for tokens in spellings for n in range(len(tokens) + 1)))
        after = dict(zip(prefixes, _next_tokens(sampling, context, prefixes), strict=True))
        enders, total = torch.tensor(sorted(self._enders), dtype=torch.int64), dict.fromkeys(self._marks, 0.0)
        for code, tokens in zip(self._codes.values(), spellings, strict=True):
            probability = float(after[tuple(tokens)][enders].sum()) if self._enders else 1.0
            for n, token in enumerate(tokens):
                probability *= float(after[tuple(tokens[:n])][token])
            total[code] += probability
        readable, plain = self._game.notation(), self._game.notation(self._game.plain)
        ranked = sorted(total, key=total.__getitem__, reverse=True)
        return [Candidate(readable.spell(code, self._marks[code]), plain.words[code], total[code]) for code in ranked]


def _fits(text: str, move: str, closer: str) -> bool:
    """Whether `text` agrees with the move, any white space and the closer, as far as it goes."""
    rest = text.removeprefix(move).lstrip()
    return move.startswith(text) or (text.startswith(move) and closer.startswith(rest[: len(closer)]))


def _next_tokens(sampling: Sampling, context: list[int], prefixes: list[tuple[int, ...]]) -> list[Tensor]:
    """[V] The probabilities that follow `context` and each of `prefixes`, of which the first is empty."""
    model, forest = sampling.model, Forest(forks=not sampling.model.slow)
    places = [forest.edit(0, context), *(forest.edit(len(context), prefix) for prefix in prefixes[1:])]
    found: dict[tuple[int, int], Tensor] = {}
    for batch in forest.batches(range(len(forest.trees)), _BUDGET):
        trees, wanted = forest.stack(batch, model.device), [place for place in places if place[0] in batch]
        nodes = [batch.index(tree) * trees.tokens.shape[1] + node for tree, node in wanted]
        log_probs = model(trees, torch.tensor(nodes, device=model.device), sampling.log_probs)
        found.update(zip(wanted, log_probs.exp().cpu(), strict=True))
    return [found[place] for place in places]
