"""A token policy with no model."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from llmenv.games import noise
from llmenv.transforms.env import TokenEnv


class RandomLegal(TensorDictModuleBase):
    """Spells a uniformly random legal move, one token a step. It needs no `legal_only`.

    Its choices follow from the env's row seeds, and it can finish a move that another policy began.
    """

    def __init__(self, env: TokenEnv) -> None:
        super().__init__()
        self.in_keys: list[str] = []
        self.out_keys = ["action"]
        self.games, self.reader = env.games, env.format.reader
        lexicon = self.reader.lexicon
        columns = lexicon.continuations
        real = (columns < len(lexicon.tokens)).sum(2, keepdim=True)
        longest = columns.gather(2, (real - 1).clamp(min=0)).squeeze(2)
        tokens = torch.tensor([*lexicon.tokens, lexicon.tokens[lexicon.end_column]])
        self._next_token = tokens[longest].to(env.device)  # [words + 1, letters]
        self._answer_start = torch.tensor(self.reader.answer_start([]), dtype=torch.int64).to(env.device)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        games, words, span = self.games, self.reader.legal.words, self.reader.span()
        pick = noise.below(games.draw() >> 32, games.state.count)  # Other bits than a random player takes.
        word = words.gather(1, pick[:, None]).squeeze(1).long()
        astray = games.rows((word < span.low) | (word >= span.high))
        if not astray.empty:
            others, none = astray.take(words), len(self._next_token) - 1
            alive = (others >= astray.take(span.low)[:, None]) & (others < astray.take(span.high)[:, None])
            word = astray.put(word, others.masked_fill(~alive, none).amin(1).long())
        action = self._next_token.take(span.depth.add(word, alpha=self._next_token.shape[1]))
        if (answering := self.reader.answering) is not None:  # After reasoning, the opener must be written first.
            opening = self._answer_start.take(self.reader.length % len(self._answer_start))
            action = torch.where(answering, action, opening)
        return tensordict.set("action", action)
