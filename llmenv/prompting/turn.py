"""A language model's turn: its prompt, its replies, the feedback on them, and the conversation that is kept."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.common.reasoning import open_mark
from llmenv.games import history
from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games
from llmenv.games.player import Reply
from llmenv.games.starts import Starts
from llmenv.games.stateful import Stateful
from llmenv.prompting.chat import Conversation, Message, as_dicts, last_turns
from llmenv.prompting.completion import Completion
from llmenv.prompting.renderer import Renderer

OnIllegal = Literal["retry", "forfeit", "random"]

_CARRIED = ("text", "error", "tokens", "prompt_tokens", "completion_tokens", "seconds", "cost", "forced")
_QUOTABLE = re.compile(r"[\w+#=:.\- ]{0,24}")  # Anything else could carry a chat template's own tokens.


class Turn(Stateful):
    """Keeps each row's conversation, on the host. The token env, `TextEnv` and every language player drive one.

    A driver calls `ask`, has a model complete the prompt, turns that into a `Reply` with `read`, and hands it to
    `reject` or `accept`.

    Args:
        opened: Whether prompts end with the opener, so that replies start with the move. The default is that they do
            where the format is no chat and has no reasoning.
    """

    def __init__(self, renderer: Renderer, rows: int, opened: bool | None = None) -> None:
        self.renderer = renderer
        self.opened = not (renderer.chat or renderer.reasoning) if opened is None else opened
        self.cue = renderer.opener if self.opened else ""
        """What ends a prompt, and is the start of the model's message."""
        self.conversations: list[Conversation] = [[] for _ in range(rows)]

    def state_dict(self) -> dict[str, Any]:
        return {"conversations": [[tuple(message) for message in each] for each in self.conversations]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.conversations = [[Message(*message) for message in each] for each in state["conversations"]]

    def start(self, games: Games, rows: Sequence[int]) -> None:
        """Ask for a move in a new conversation."""
        for row in rows:
            self.conversations[row] = []
        self.ask(games, rows)

    def ask(self, games: Games, rows: Sequence[int]) -> None:
        """Ask for the next move, after as many earlier turns as the format keeps."""
        renderer = self.renderer
        fresh = [row for row in rows if not (renderer.turns and self.conversations[row])]
        later = [row for row in rows if renderer.turns and self.conversations[row]]
        systems = renderer.fill(renderer.system, games, fresh)
        for row, system, text in zip(fresh, systems, renderer.prompts(games, fresh), strict=True):
            self.conversations[row] = [Message("system", system)] if system else []
            self.conversations[row].append(Message("user", text))
        for row, text in zip(later, renderer.fill(renderer.follow_up, games, later), strict=True):
            self.conversations[row] = [*last_turns(self.conversations[row], renderer.turns), Message("user", text)]

    def messages(self, row: int) -> list[dict[str, str]]:
        """A row's prompt as chat APIs take it."""
        messages = as_dicts(self.conversations[row])
        if messages:
            messages[-1]["content"] += self.cue
        return messages

    def read(self, games: Games | Starts, completions: Mapping[int, Completion]) -> dict[int, Reply]:
        """The record of each row's attempt. This is the one place where a reply's text is parsed."""
        words = {
            row: None if each.draft or each.stop == "refusal" else self.renderer.read(each.text, self.opened)
            for row, each in completions.items()
        }
        moves = {row: each.move for row, each in completions.items()}
        unread = {row: word for row, word in words.items() if moves[row] is None}
        moves |= _find_moves(games, unread, self.renderer.style.notation)
        return {row: self._reply(each, words[row], moves[row] or NO_MOVE) for row, each in completions.items()}

    def review(self, games: Games, replies: Mapping[int, Reply]) -> dict[int, Reply]:
        """The replies with their `lenient` moves: where one is no legal move in the format, one in any spelling."""
        game, notation = games.game, self.renderer.style.notation
        failed = [row for row, each in replies.items() if not (each.move or each.error or each.unanswered)]
        positions = zip(failed, self.renderer.fill("{position}", games, failed), strict=True)
        words = {row: game.review(position, replies[row].answer, notation, False).move for row, position in positions}
        moves = _find_moves(games, words, game.plain)
        return {row: reply._replace(lenient=moves.get(row, NO_MOVE)) for row, reply in replies.items()}

    def _reply(self, completion: Completion, word: str | None, move: int) -> Reply:
        if not (self.opened or self.renderer.closer or move):  # In a chat without markers, the move can be anywhere.
            word = None
        text = completion.text.rpartition(self.renderer.opener)[2] if completion.forced else completion.text
        cut_off = completion.stop == "length" and word is None
        if completion.stop == "length" and (self.opened or completion.forced):
            # A model whose answer was started for it may run on to the limit, whatever its move.
            cut_off = bool(open_mark(text)) and not (move or completion.forced)
            text = next(iter(text.split()), "")  # What follows its first word may be a draft.
        return Reply(
            answer=text.strip() if word is None else word,
            marked=word is not None,
            move=move,
            unanswered="refused" if completion.stop == "refusal" else "cut off" if cut_off else None,
            **{name: getattr(completion, name) for name in _CARRIED},
        )

    def spells_move(self, reply: Reply) -> bool:
        """Whether a reply has a move of the notation where the format has one, legal or not."""
        return self.renderer.read(reply.text, self.opened) in self.renderer.notation.spellings

    def explain(self, games: Games, row: int, reply: Reply) -> str:
        """Why a reply was no legal move, in a sentence that quotes no more of it than a move."""
        renderer = self.renderer
        if reply.unanswered == "cut off":
            return "Your reply ran out of tokens before it gave a move."
        if not (reply.marked and _QUOTABLE.fullmatch(reply.answer)):
            return f"Your reply has no move in the form {renderer.example('MOVE').strip()}."
        return games.game.explain(renderer.fill("{position}", games, [row])[0], reply.answer, renderer.style.notation)

    def reject(self, games: Games, row: int, reply: Reply) -> None:
        """Tell the model why its reply was no legal move. A format without feedback takes the reply back instead."""
        if self.renderer.feedback:
            (text,) = self.renderer.fill(self.renderer.feedback, games, [row])
            self.accept(row, reply)
            text = text.replace("{reason}", self.explain(games, row, reply))
            self.conversations[row].append(Message("feedback", text))

    def accept(self, row: int, reply: Reply) -> None:
        """Keep a reply in the conversation."""
        # One that was cut off would fill the context, and some servers refuse a blank message.
        kept = self.cue + reply.text if reply.unanswered != "cut off" else ""
        message = Message("assistant", kept, reply.tokens) if kept else Message("assistant", "…")
        self.conversations[row] = [*self.conversations[row], message]

    def advance(self, games: Games, replies: Mapping[int, Reply], plies: Sequence[int]) -> None:
        """In an env: go on from `replies` that were given when the games had so many `plies`."""
        played = games.played.tolist()
        for row, reply in replies.items():
            if played[row] == plies[row]:
                self.reject(games, row, reply)
            elif reply.move:
                self.accept(row, reply)
            else:  # A random move was played for the model.
                (move,) = history.spell([int(games.moves[row, plies[row]])], self.renderer.notation)
                self.accept(row, Reply(self.renderer.example(move).removeprefix(self.cue), move))
        self.ask(games, [row for row in replies if played[row] != plies[row]])


class Attempts(Stateful):
    """Counts each row's illegal replies in a row, and says what an env does about them."""

    state_fields = ("failures",)

    def __init__(self, games: Games, on_illegal: OnIllegal, attempts: int = 5) -> None:
        if on_illegal not in get_args(OnIllegal):
            raise InputError(f"on_illegal must be retry, forfeit or random, not {on_illegal!r}")
        if attempts < 1:
            raise InputError(f"attempts must be at least 1, not {attempts}")
        self.games = games
        self.on_illegal = on_illegal
        self.limit = attempts if on_illegal == "retry" else 1
        self.failures = torch.zeros_like(games.played)

    def judge(self, move: Tensor, ended: Tensor) -> dict[str, Tensor]:
        """The game env's input, for replies that have `ended` [B] with `move` [B] or `NO_MOVE`."""
        legal = move.bool()
        illegal = ended & ~legal
        self.failures = (self.failures + illegal) * ~legal
        if self.on_illegal == "random":
            move = torch.where(illegal, self.games.random_moves(illegal), move)
        return {"move": move, "ready": legal | (illegal & (self.failures >= self.limit)), "rejected": illegal}

    def clear(self, mask: Tensor) -> None:
        self.failures = self.failures.masked_fill(mask, 0)


def _find_moves(games: Games | Starts, words: Mapping[int, str | None], notation: str | None) -> dict[int, int]:
    """By row: the legal move that its word spells, or `NO_MOVE`."""
    if not words:
        return {}
    state = games.state.take(torch.tensor(list(words), device=games.state.ply.device))
    moves = games.game.find_moves(state, [word or "" for word in words.values()], notation)
    return dict(zip(words, moves.tolist(), strict=True))
