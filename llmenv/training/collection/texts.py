"""Text for the warm-up: a file's prompts and completions, or traces that are written as they are needed."""

import json
import math
import random
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path

import torch

from llmenv.common.errors import InputError
from llmenv.common.files.records import sample
from llmenv.common.files.skips import Skips
from llmenv.common.quoting import counted
from llmenv.games import noise
from llmenv.games.fields import split_fields
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer
from llmenv.games.starts import Starts
from llmenv.games.styles import Template, asking
from llmenv.policies.traces import check_style, write_traces
from llmenv.prompting.exchange import Encoded, Exchange, ExchangeEncoder, as_reasoning
from llmenv.prompting.options import PromptOptions
from llmenv.prompting.renderer import Renderer
from llmenv.prompting.turn import Turn
from llmenv.training.collection.examples import TargetSource
from llmenv.training.collection.positions import Pools
from llmenv.training.collection.text_rows import TextRow, read_completions

MAX_ROWS = 1_000_000
"""Rows kept from a file: a uniform sample, if it has more."""
_SAMPLE = 256  # Examples that are checked before a run, and at most set aside to measure it.


class TextFile(TargetSource):
    """A file's examples, `batch` at a time, in a new order for each epoch. A few rows are set aside as `held_out`.

    An example is passed over if it shows a held-out position, or has more than `limit` tokens.
    """

    state_fields = ("cursor",)

    def __init__(
        self, path: Path, encoder: ExchangeEncoder, pools: Pools, batch: int, limit: int, seed: int, skips: Skips
    ) -> None:
        self.path, self.encoder, self.pools = path, encoder, pools
        self.batch, self.limit, self.seed = batch, limit, seed
        self.game = encoder.renderer.game.without_claims().to("cpu")
        rows = sample(read_completions(path, self.game.position_name, skips), MAX_ROWS, seed=0)
        random.Random(0).shuffle(rows)
        self._check_options({row.options for row in rows} - {""})
        has_messages = any(not isinstance(row.exchanges[0].prompt, str) for row in rows)
        if has_messages and not getattr(encoder.vocabulary.tokenizer, "chat_template", None):
            raise InputError(
                f"{path} has messages, but the tokenizer {encoder.vocabulary.name} has no chat template: "
                "give 'prompt' and 'completion' as plain text, or train a chat model"
            )
        self._sampled = len(rows) == MAX_ROWS
        aside = {repr(row.exchanges[0].prompt) for row in rows[: min(_SAMPLE, len(rows) // 20)]}
        train = [row for row in rows if repr(row.exchanges[0].prompt) not in aside]
        self.rows = _one_each(train or rows)
        self.held_out = self._usable(_one_each(rows[: len(aside)])[:_SAMPLE]) if train else []
        self.cursor = 0
        self._order = lru_cache(1)(self._shuffled)
        self._remarks = self._check(self.rows[:_SAMPLE])

    def draw(self, seed: int) -> list[Encoded]:
        found: list[Encoded] = []
        while len(found) < self.batch:
            places = [divmod(self.cursor + n, len(self.rows)) for n in range(self.batch - len(found))]
            self.cursor += len(places)
            found += self._usable([self.rows[self._order(epoch)[place]] for epoch, place in places])
        return found

    @cached_property
    def tokens(self) -> set[int]:
        return _likely_tokens(self._usable(self.rows[: 8 * _SAMPLE]), self.encoder)

    def summary(self) -> str:
        epoch = counted(math.ceil(len(self.rows) / self.batch), "step")
        first = (
            f"Warm-up on {counted(len(self.rows), 'completion')}, {epoch} an epoch; "
            f"{len(self.held_out):,} more measure held_out_loss."
        )
        sampled = [f"They are from a uniform sample of {MAX_ROWS:,} rows."] if self._sampled else []
        return " ".join([first, *sampled, *self._remarks])

    def _shuffled(self, epoch: int) -> list[int]:
        return random.Random(f"{self.seed} {epoch}").sample(range(len(self.rows)), len(self.rows))

    def _usable(self, rows: list[TextRow]) -> list[Encoded]:
        encoded = self.encoder([row.exchanges[0] for row in compress(rows, self._unseen(rows))])
        return [each for each in encoded if len(each.prompt) + len(each.completion) <= self.limit]

    def _unseen(self, rows: list[TextRow]) -> list[bool]:
        """Whether each row's position, or else each one that its prompt shows, may be trained on."""
        shown = [self.game.positions_in(row.position or _text_of(row.exchanges[0])) for row in rows]
        positions = list({position for each in shown for position in each})
        usable = set(compress(positions, self.pools.usable(Starts.of(self.game, positions)))) if positions else set()
        return [usable.issuperset(each) for each in shown]

    def _check_options(self, stored: set[str]) -> None:
        """Refuse rows that llmenv made for other prompts or answers than the run's, unless some rows are for those."""
        made = {}
        for text in sorted(stored):
            with suppress(InputError, ValueError, TypeError):  # A function or a template is stored only in outline.
                made[text] = asking(PromptOptions.of(json.loads(text)).style(self.game))
        if made and len(made) == len(stored) and asking(self.encoder.renderer.style) not in made.values():
            options = "the default prompt options" if min(made) == "{}" else f"the prompt options {min(made)}"
            raise InputError(
                f"{self.path}: its rows were made with {options}, so the run would be taught other prompts or answers "
                "than it plays with: make them again with the run's prompt options, or give the run theirs"
            )

    def _check(self, rows: list[TextRow]) -> list[str]:
        """Remarks on a sample. Refuses a file of which the run could use little."""
        unseen = list(compress(rows, self._unseen(rows)))
        if not unseen:
            raise InputError(f"{self.path}: all of {len(rows)} sampled rows show positions that are held out")
        try:
            encoded = self.encoder([row.exchanges[0] for row in unseen])
        except InputError as error:
            raise InputError(f"{self.path}: its rows cannot be written in the model's tokens: {error}") from None
        check_budget(encoded, self.encoder.renderer.reasoning, str(self.path))
        long = sum(len(each.prompt) + len(each.completion) > self.limit for each in encoded)
        if 2 * long > len(encoded):
            raise InputError(f"{self.path}: most examples are longer than the context of {self.limit:,} tokens")
        remarks = _mismatches([row.exchanges[0] for row in unseen], self.encoder.renderer)
        causes = {"show held-out positions": len(rows) - len(unseen), f"have over {self.limit:,} tokens": long}
        return remarks + [f"About {n / len(rows):.1%} {cause}, and are left out." for cause, n in causes.items() if n]


class Traced(TargetSource):
    """Another source's positions, each with one move drawn from its targets, and a trace that leads to it."""

    state_fields = ("source",)

    def __init__(self, source: TargetSource, encoder: ExchangeEncoder, style: str, teacher: BasePlayer | None) -> None:
        check_style(style, teacher)
        if not encoder.renderer.reasoning:
            raise InputError("warmup.traces needs a budget: set prompt.reasoning to a number of tokens")
        self.source, self.encoder, self.style, self.teacher = source, encoder, style, teacher
        before = source.state_dict()
        self._sample = self.draw(0, 8 * _SAMPLE if style == "short" else _SAMPLE // 8)
        source.load_state_dict(before)
        check_budget(self._sample, encoder.renderer.reasoning, f"warmup.traces = {style!r}")

    def draw(self, seed: int, most: int | None = None) -> list[Encoded]:
        renderer = self.encoder.renderer
        targets = self.source.draw(seed)
        assert not isinstance(targets, list)
        index = torch.arange(len(targets.starts))[:most]
        starts = targets.starts.take(index)
        moves = targets.draw_moves(noise.mix(torch.arange(len(targets.starts)), noise.signed(seed)))[index]
        traces = write_traces(starts, moves, teacher=self.teacher, style=self.style, notation=renderer.style.notation)
        turn = Turn(renderer, len(starts))
        turn.ask(Games(starts.game, len(starts), starts, capacity=0, in_order=True), range(len(starts)))
        prompts = [each if renderer.chat else each[0].content for each in turn.conversations]
        answers = [renderer.example(renderer.notation.spell(move)) for move in moves.tolist()]
        exchanges = [
            Exchange(prompt, as_reasoning(renderer, prompt, trace) + answer)
            for prompt, trace, answer in zip(prompts, traces, answers, strict=True)
        ]
        return self.encoder(exchanges)

    def summary(self) -> str:
        return self.source.summary()

    @cached_property
    def tokens(self) -> set[int]:
        return _likely_tokens(self._sample, self.encoder)


def check_budget(examples: list[Encoded], budget: int, source: str) -> None:
    """Refuse to teach reasoning that a rollout would mostly cut off."""
    lengths = [each.reasoning for each in examples]
    if 2 * sum(length > budget for length in lengths) > len(lengths):
        raise InputError(
            f"{source}: most completions reason for more than prompt.reasoning ({budget}) tokens, and the longest "
            f"in a sample for {max(lengths):,}: raise it"
        )


def _mismatches(exchanges: list[Exchange], renderer: Renderer) -> list[str]:
    """A warning for each way in which most `exchanges` differ from a rollout's."""
    opener, style = renderer.opener.strip(), renderer.style
    texts = style.texts if isinstance(style, Template) else {}
    beginning = split_fields(texts.get("text", ""))[0].strip()
    half, found = len(exchanges) / 2, []
    if not renderer.chat and sum(not isinstance(each.prompt, str) for each in exchanges) > half:
        found.append(f"most rows are messages, but the run's prompts are plain text, in the format {renderer.label}")
    if sum(beginning not in _text_of(each) for each in exchanges) > half:
        found.append(f"most prompts lack {beginning!r}, with which the run's begin")
    if renderer.reasoning and sum(opener not in each.completion for each in exchanges) > half:
        found.append(f"most completions lack {opener!r}, with which the run's answers begin")
    return [f"Warning: {text}." for text in found]


def _likely_tokens(examples: list[Encoded], encoder: ExchangeEncoder) -> set[int]:
    """Those of the completions, and the added ones, which learn together and so are easily taken for one another."""
    added = encoder.vocabulary.tokenizer.added_tokens_decoder
    return {token for token in added if not added[token].special}.union(*(each.completion for each in examples))


def _one_each(rows: list[TextRow]) -> list[TextRow]:
    return [row._replace(exchanges=[exchange]) for row in rows for exchange in row.exchanges]


def _text_of(exchange: Exchange) -> str:
    return exchange.prompt if isinstance(exchange.prompt, str) else "\n".join(each.content for each in exchange.prompt)
