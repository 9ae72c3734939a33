"""A local model's turn, followed token by token for people to look at."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from llmenv.games.game import NO_MOVE
from llmenv.games.player import Reply
from llmenv.games.starts import Starts
from llmenv.policies.lm.generator import LocalGenerator
from llmenv.policies.lm.mass import legal_with_marks, move_probabilities
from llmenv.transforms.formats import Renderer

_OPTIONS = 4
_REASONING_STRIDE = 8  # Reasoning can be long, so it is shown this many tokens at a time.


class Candidate(NamedTuple):
    """A legal move, and the probability of writing it at the first try."""

    move: str
    """As people read it."""
    plain: str
    probability: float


@dataclass(frozen=True)
class Option:
    """A token that could come next."""

    text: str
    probability: float
    """Over the whole vocabulary, even when only legal tokens may be drawn."""
    legal: bool | None
    """Whether the answer can still be a legal move after it. None while the model reasons."""
    ends: bool
    """Whether it only ends the move."""
    chosen: bool


@dataclass
class Attempt:
    legal_only: bool
    steps: list[list[Option]] = field(default_factory=list)
    """For each token, the likeliest options. The chosen one is always among them."""
    rejection: str = ""


@dataclass
class Thought:
    """What a model has done so far in one turn."""

    move: int = NO_MOVE
    prompt: str = ""
    mirrored: bool = False
    """Whether the model sees the second player's side as the first's, so that in chess its `e2` is e7."""
    value: float | None = None
    """The reward that the model expects, if its value head was trained."""
    candidates: list[Candidate] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)


class ThoughtRecorder:
    """Follows a generator through one position, and calls `show` each time the `thought` has grown."""

    def __init__(
        self,
        position: Starts,
        renderer: Renderer,
        generator: LocalGenerator,
        show: Callable[[Thought], None],
        opened: str = "",
    ) -> None:
        """`opened` is the mark with which the prompt begins the model's reasoning, if any."""
        self._opened = opened
        self.position = position
        self.renderer = renderer
        self.generator = generator
        self.show = show
        self.thought = Thought(mirrored=renderer.notation.mirrored and bool(position.state.turn))
        self._marks = dict(legal_with_marks(position)[0])
        self._words = {
            renderer.notation.spell(move, mark) for move, most in self._marks.items() for mark in range(most + 1)
        }
        self._enders = set(generator.lexicon.vocabulary.enders) if generator.lexicon.needs_ender else set()
        self._text = ""

    def begin(self, legal_only: bool) -> None:
        self.thought.attempts.append(Attempt(legal_only))
        self._text = ""

    def note_token(self, features: Tensor, token: Tensor) -> None:
        thought = self.thought
        vocabulary = self.generator.lexicon.vocabulary
        model = self.generator.sampling.model
        context = self.generator.decoder.contexts[0]
        written = self._answer()
        thought.attempts[-1].steps.append(self._options(features, int(token), written))
        if not thought.prompt:
            thought.prompt = vocabulary.text(context)
            thought.value = float(model.value(features)) if model.value_head.weight.any() else None
        if written == "" and not thought.candidates:
            thought.candidates = self._rank(context)
        if written is None or not self.ends(written, int(token)):
            self._text += vocabulary.shown(int(token))
        if written is not None or len(thought.attempts[-1].steps) % _REASONING_STRIDE == 0:
            self.show(thought)

    def end(self, reply: Reply) -> None:
        self.thought.move = reply.played
        if not reply.played:
            game = self.position.game
            found = self.renderer.find_answer(reply.text, not self.renderer.reasoning)
            self.thought.attempts[-1].rejection = (
                game.explain(game.describe(self.position.state)[0], found[0].strip(), self.renderer.style.notation)
                if found
                else "The reasoning ended without an answer."
            )
        self.show(self.thought)

    def ends(self, written: str, token: int) -> bool:
        """Whether `token` only ends the move, and adds nothing to it."""
        return token in self._enders and (bool(written) or token in self.generator.lexicon.vocabulary.stops)

    def allows(self, written: str, token: int) -> bool:
        """Whether an answer can still be legal after `token`. Unlike the mask, this knows every ending and suffix."""
        lead = self.renderer.lead
        piece = self.generator.lexicon.vocabulary.pieces[token]
        if self.ends(written, token):
            return any(written == lead + word for word in self._words)
        if not self.renderer.closer:
            return bool(piece) and any((lead + word).startswith(written + piece) for word in self._words)
        return bool(piece) and any(
            _fits((written + piece).lstrip(), word, self.renderer.closer.lstrip()) for word in self._words
        )

    def _answer(self) -> str | None:
        """What follows the opener so far, or None while the model reasons."""
        if not self.renderer.reasoning:
            return self._text
        _, opener, answer = self._text.rpartition(self.renderer.opener)
        return answer if opener and self.renderer.find_answer(self._opened + self._text, False) else None

    def _options(self, features: Tensor, chosen: int, written: str | None) -> list[Option]:
        probabilities = self.generator.sampling.log_probs(features)[0].exp()
        tokens = probabilities.topk(min(_OPTIONS, len(probabilities))).indices.tolist()
        if chosen not in tokens:
            tokens[-1] = chosen
        return [
            Option(
                text=self.generator.lexicon.vocabulary.shown(token),
                probability=float(probabilities[token]),
                legal=None if written is None else self.allows(written, token),
                ends=written is not None and self.ends(written, token),
                chosen=token == chosen,
            )
            for token in tokens
        ]

    def _rank(self, context: list[int]) -> list[Candidate]:
        """Every legal move, likeliest first."""
        game = self.position.game
        (found,) = move_probabilities(self.generator.sampling, self.generator.lexicon, self.position, [context])
        return [
            Candidate(
                game.notation().spell(move, self._marks[move]), game.notation(game.plain).words[move], found[move]
            )
            for move in sorted(found, key=found.__getitem__, reverse=True)
        ]


def _fits(text: str, move: str, closer: str) -> bool:
    """Whether `text` agrees with the move, any white space and the closer, as far as it goes."""
    rest = text.removeprefix(move).lstrip()
    return move.startswith(text) or (text.startswith(move) and closer.startswith(rest[: len(closer)]))
