"""The automaton against a plain reading of the decoded text, and the reasoning budget."""

import random
import re
from copy import deepcopy
from functools import cache

import chess
import pytest
import torch
from transformers import AutoTokenizer

import llmenv
import llmenv.prompting.options
from llmenv.games import Games, Starts
from llmenv.games.chess import Chess
from llmenv.transforms import make_format
from tests.support import chats, envs, models

FEN = "r3k2r/pP4pp/8/8/4P3/5N2/P5PP/RN2K2R w KQkq - 0 9"
BOARD = chess.Board(FEN)
SPELLINGS = {
    spelling: move.uci()
    for move in BOARD.legal_moves
    for san in [BOARD.san(move)]
    for spelling in {san, san.rstrip("+#"), san.replace("#", "+")}
}
MARKS = {"<think>": "</think>", "[THINK]": "[/think]", "<|channel|>analysis": "<|channel|>final<|message|>"}
ANSWERS = ["<answer>{move}</answer>", "Final move: {move} !!", "**{move}**"]
SPANNING = ["><", "><answer", "</think><answer>", ">N", "> e", "5</", "+</answer>", "<answer>e5</answer>", "></think>"]
SPANNING += [": N", "5 !", "**N", "5**", "!!\n"]
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m", "google-t5/t5-small"]


@cache
def tokenizer_of(family):
    if family in REAL:
        try:
            tokens = AutoTokenizer.from_pretrained(family)
        except OSError:
            pytest.skip(f"{family} cannot be downloaded")
        if "t5" in family:
            tokens.add_tokens(["<"])
        return tokens
    if family != "spanning":
        return chats.tokenizer(kind=family)
    tokens = deepcopy(chats.tokenizer())
    tokens.add_tokens(SPANNING)
    return tokens


def plain_reading(text, opener, closer, thinking):
    """Where the answer closes, and what it holds; or None. It scans the text from the left, marker by marker."""
    start = None if opener else 0
    markers = [f"(?i:{re.escape(mark)})" for pair in MARKS.items() for mark in pair] if opener else []
    place = 0
    while True:
        wanted = markers + [re.escape(opener)] * bool(opener) + [re.escape(closer)] * (start is not None)
        found = re.compile("|".join(markers if thinking else wanted)).search(text, place)
        if not found:
            return None
        place = found.end()
        if found[0] == closer and start is not None:
            return place, text[start : found.start()].strip()
        thinking = found[0].lower() in map(str.lower, MARKS)
        start = place if found[0] == opener else None


def random_reply(rng, opener, closer, reasons):
    def move():
        return rng.choice([*rng.sample(sorted(SPELLINGS), 5), "e5", "O-O", "bxa8=Q+", "e5+", "N c3", "Nd2", "e", ""])

    def space():
        return rng.choice(["", "", "", " ", "  "])

    def answer():
        return space() + move() + space() + rng.choice([closer] * 6 + [closer[:-1], closer[:1] + closer])

    if not reasons:
        return answer() + "."
    parts = [*MARKS, *MARKS.values(), *MARKS.values(), "Hm, e5 is <", "a ", opener, opener[:-1], closer, "<THINK>"]
    words = [opener + answer() if rng.random() < 0.25 else rng.choice(parts) for _ in range(rng.randrange(6))]
    return "".join(words) + rng.choice(["", "</think>"]) + opener + answer() + "."


def random_split(rng, text, ids):
    tokens = []
    while text:
        sizes = [size for size in range(1, min(len(text), 24) + 1) if text[:size] in ids]
        size = rng.choice([sizes[-1], rng.choice(sizes)])
        tokens.append((ids[text[:size]], size))
        text = text[size:]
    return tokens


@pytest.mark.parametrize(
    ("family", "answer", "reasoning", "thought"),
    [
        *((family, ANSWERS[0], 400, "") for family in ["characters", "bpe", "sentencepiece", "spanning", *REAL]),
        *(("spanning", answer, reasoning, "") for answer in ANSWERS[1:] for reasoning in (0, 400)),
        ("spanning", ANSWERS[0], 0, ""),
        ("spanning", ANSWERS[0], 400, "<think>"),
    ],
)
def test_any_split_into_tokens_is_read_as_its_text_is(family, answer, reasoning, thought):
    rng, rows, tokenizer = random.Random(0), 600, tokenizer_of(family)
    if thought:
        tokenizer = deepcopy(tokenizer)
        tokenizer.chat_template = chats.TEMPLATES["thinking"]
    style = llmenv.Template("1", answer, chat=bool(thought), reasoning=reasoning)
    games = Games(Chess(), rows, Starts.of(Chess(), [FEN]))
    format = make_format(games, tokenizer, style, max_tokens=40)
    reader, vocabulary = format.reader, format.vocabulary
    reader.clear(games.live)
    reader.legal.update(games.live)
    ids = {vocabulary.shown(token): token for token in range(vocabulary.size) if token not in vocabulary.stops}
    texts = [random_reply(rng, style.opener, style.closer, reasoning) for _ in range(rows)]
    splits = [[*random_split(rng, text, ids), (vocabulary.eos, 0)] for text in texts]

    found = {}
    for step in range(max(map(len, splits))):
        active = torch.tensor([row not in found for row in range(rows)])
        reader.read(torch.tensor([each[min(step, len(each) - 1)][0] for each in splits]), active)
        reading = reader.finish(active)
        found |= {row: (step + 1, int(reading.move[row])) for row in reading.ended.nonzero().flatten().tolist()}

    legal = 0
    for row, (text, split) in enumerate(zip(texts, splits, strict=True)):
        end, word = plain_reading(text, style.opener * bool(reasoning), style.closer, bool(thought)) or (None, None)
        sizes = [size for _, size in split]
        length = len(split) if end is None else next(n for n in range(len(split)) if sum(sizes[:n]) >= end)
        assert (found[row][0], Chess().notation("uci").words[found[row][1]]) == (length, SPELLINGS.get(word, "")), text
        if word in SPELLINGS:  # An endpoint's reply is read from its text.
            assert format.renderer.read(thought + text[:end], opened=not reasoning) == word
            legal += 1
    assert rows / 10 < legal < rows * 0.9


def budgeted(template="plain", **options):
    style = llmenv.Template("{side}", "<a>{move}</a>", chat=True, **{"reasoning": 12} | options)
    return envs.Table(envs.make(tokens=chats.tokenizer(template, "characters"), format=style, opponent=None))


def test_a_model_may_reason_for_exactly_its_budget():
    assert budgeted().type("x" * 12 + "<a>e4</a>")["moved"].item()
    table = budgeted()
    assert not table.type("x" * 12)["illegal"].item()
    assert table.type("x")["illegal"].item()


@pytest.mark.parametrize(
    ("template", "start", "forced"),
    [
        ("plain", "x", "<a>"),
        ("plain", "<think>", "\n</think>\n\n<a>"),
        ("thinking", "x", "\n</think>\n\n<a>"),
        ("channels", "<|channel|>analysis", "<|end|><|start|>assistant<|channel|>final<|message|><a>"),
    ],
)
def test_a_thought_that_runs_out_is_closed_and_the_answer_started(template, start, forced):
    table = budgeted(template, force_answer=True)
    before, tokens = len(table.contexts[0]), table.vocabulary.encode_rest(start + "x" * 12)[:12]
    for token in tokens:
        assert len(table.contexts[0]) < before + 12
        td = table.step(token)
    assert envs.flags(td, "illegal", "moved", "forced") == (False, False, False)
    assert table.contexts[0][before : before + 12] == tokens
    assert table.vocabulary.decode(table.contexts[0][before + 12 :]) == forced
    assert envs.flags(table.type("e4</a>"), "moved", "forced") == (True, True)
    assert envs.flags(table.type("</think><a>e5</a>"), "moved", "forced") == (True, False)


def test_an_answer_is_forced_only_once_a_reply():
    table = budgeted(force_answer=True)
    table.type("x" * 12)
    assert envs.flags(table.type("<think>"), "illegal", "forced") == (True, True)


@pytest.mark.parametrize("force", [False, True])
def test_forcing_answers_gives_a_model_no_more_tokens(force):
    table = budgeted(force_answer=force)
    most = 12 + len("<a>") + len(" Qa1xb2# </a>")
    assert not table.type(("x" * 12 + ("" if force else "<a>")).ljust(most - 1, "y"))["illegal"].item()
    assert table.type("y")["illegal"].item()


def test_a_step_that_adds_a_token_stores_a_token():
    env = llmenv.make("chess", models.tokenizer(), num_envs=3, format="dialogue", reasoning=4000)
    steps = env.rollout(20, lambda td: td.set("action", torch.tensor([5, 6, 7])))
    assert steps["next", "tokens"].shape[2] > 4000 and steps["next", "tokens"][:, :, 0].unique().tolist() == [5, 6, 7]
    assert {step["next", "tokens"].untyped_storage().nbytes() for step in steps.unbind(1)} == {3 * 4}


def test_a_character_that_is_split_among_tokens_is_decoded_whole():
    vocabulary = make_format(Games(Chess(), 1), models.tokenizer("bpe")).vocabulary
    assert vocabulary.decode(models.tokenizer("bpe").encode(" ♞f3 é")) == " ♞f3 é"
