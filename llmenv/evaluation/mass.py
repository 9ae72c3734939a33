"""The probability that a local model writes a legal move, computed without sampling."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from llmenv.games.starts import Starts
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.forest import Forest
from llmenv.policies.lm.player import ModelPlayer
from llmenv.policies.lm.sampling import CHUNK, Sampling
from llmenv.policies.text import legal_with_marks
from llmenv.transforms.lexicon import Lexicon

_BUDGET = 2048  # Tokens in one pass.


@torch.no_grad()
def legal_mass(player: ModelPlayer, starts: Starts) -> list[float]:
    """For each start, the probability that a first try is legal, from one tree-masked pass.

    It counts the tokenizer's own tokenization of each legal move, with each suffix that is true of it, and
    then any token that ends the move. That is exact for characters, and otherwise a lower bound, since a
    model can also spell a move from other pieces. White space that pads a move inside its markers is left
    out too. At temperature 0 it is the mass at temperature 1.
    """
    edits = Edits.read(player.observe(starts))
    lexicon = player.env.format.reader.lexicon
    columns, forest = _columns(lexicon), Forest(forks=not player.model.slow)
    owners: list[int] = []  # By spelling: its start.
    steps: list[tuple[int, int, int, int]] = []  # A tree, a node, the column that must come next, the spelling.
    for row, legal in enumerate(legal_with_marks(starts.game, starts.state, player.style.notation)):
        prompt = edits.tokens[row, : edits.count[row]].tolist()
        root = forest.edit(0, prompt)
        moves, marks = torch.tensor(legal).T
        for spelling in lexicon.spellings[lexicon.word_of_move[moves], marks].tolist():
            tokens, wanted = columns.path([token for token in spelling if token >= 0])
            places = [root, *forest.branch(len(prompt), tokens)]
            steps += [(*place, column, len(owners)) for place, column in zip(places, wanted, strict=True)]
            owners.append(row)

    sampling = Sampling(player.model, lexicon, player.temperature or 1.0, legal_only=False)
    tree, node, column, spelling = np.array(steps).T
    log_probs = np.zeros(len(owners))
    for numbers in forest.batches(range(len(forest.trees)), _BUDGET):
        trees, inside = forest.stack(numbers, player.model.device), np.isin(tree, numbers)
        row_of_tree = np.zeros(len(forest.trees), np.int64)
        row_of_tree[numbers] = np.arange(len(numbers))
        nodes, which = np.unique((row_of_tree[tree] * trees.tokens.shape[1] + node)[inside], return_inverse=True)
        table = player.model(trees, torch.from_numpy(nodes).to(trees.tokens), lambda x: columns.score(sampling, x))
        np.add.at(log_probs, spelling[inside], table.cpu().numpy()[which, column[inside]])
    return np.bincount(owners, np.exp(log_probs), len(starts)).clip(max=1).tolist()


class _Columns:
    """What can come next in a move: one of the lexicon's tokens, or any of a group that ends it."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon, vocabulary = lexicon, lexicon.vocabulary
        self.of_token = {token: column for column, token in enumerate(lexicon.tokens)}
        self.groups: dict[int | None, Sequence[int]] = {None: vocabulary.enders}
        if lexicon.closer:  # The last token may run on past the closing marker, as `>.` does.
            spellings = lexicon.spellings[:-1].flatten(0, 1)
            last = spellings.gather(1, (spellings >= 0).sum(1, keepdim=True) - 1).unique().tolist()
            pieces = vocabulary.pieces
            self.groups = {end: [n for n, piece in enumerate(pieces) if piece.startswith(pieces[end])] for end in last}
        self.of_group = {end: len(self.of_token) + number for number, end in enumerate(self.groups)}

    def path(self, spelling: list[int]) -> tuple[list[int], list[int]]:
        """The tokens that the model must see, and the column that must follow the prompt and each of them."""
        tokens, end = (spelling[:-1], spelling[-1]) if self.lexicon.closer else (spelling, None)
        return tokens, [*(self.of_token[token] for token in tokens), self.of_group[end]]

    def score(self, sampling: Sampling, features: Tensor) -> Tensor:
        """[N, columns] Log-probabilities, from `features` [N, D]."""
        groups, parts = [torch.tensor(group, device=features.device) for group in self.groups.values()], []
        for chunk in features.split(max(1, CHUNK // self.lexicon.vocabulary.size)):
            log_probs = sampling.log_probs(chunk)
            ends = [log_probs.index_select(1, group).logsumexp(1, keepdim=True) for group in groups]
            parts.append(torch.cat([log_probs.index_select(1, sampling.tokens), *ends], 1))
        return torch.cat(parts)


_columns = lru_cache(maxsize=1)(_Columns)
