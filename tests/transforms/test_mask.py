"""Masks against a brute-force search over the tokenizer's own decoding."""

import random
from functools import cache

import chess
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from llmenv import InputError, Template
from tests.support.envs import Table, make
from tests.support.games import Nim
from tests.support.models import LETTERS, tokenizer

POSITIONS = [
    chess.STARTING_FEN,
    "r3k2r/pP4pp/8/8/3pP3/8/P5pP/R3K2R b KQkq e3 0 9",
    "R6R/3Q4/1Q4Q1/4Q3/2Q4Q/Q4Q2/pp1Q4/kBNN1KB1 w - - 0 1",
    "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1",
]
ANSWERS = {
    "pgn": lambda board, move: " " + board.san(move).rstrip("+#"),
    "chessgpt": lambda board, move: board.san(move).rstrip("+#"),
    "uci": lambda board, move: " " + move.uci(),
    "chat": lambda board, move: board.san(move).rstrip("+#") + "</answer>",
}


class Oracle:
    def __init__(self, tokens):
        anchor, self.eos, special = tokens.convert_tokens_to_ids("a"), tokens.eos_token_id, set(tokens.all_special_ids)
        pairs = [[anchor, token] for token in range(len(tokens))]
        texts = tokens.backend_tokenizer.decode_batch(pairs)
        self.pieces = {token: text[1:] for token, text in enumerate(texts) if token not in special and text[1:]}
        known = set(self.pieces.values())
        self.can_spell = cache(
            lambda text: (
                not text or any(text[:n] in known and self.can_spell(text[n:]) for n in range(1, len(text) + 1))
            )
        )

    def allowed(self, answers, written):
        rests = [answer[len(written) :] for answer in answers if answer.startswith(written)]
        heads = {rest[:n] for rest in rests for n in range(1, len(rest) + 1) if self.can_spell(rest[n:])}
        return {token for token, piece in self.pieces.items() if piece in heads} | (
            {self.eos} if "" in rests else set()
        )


def offered(table, row=0):
    return set(table.env.move_tokens[table.td["mask"][row]].tolist())


def follow_the_mask(tokens, format, steps, **options):
    table = Table(make(tokens=tokens, format=format, num_envs=8, legal_only=True, **options))
    oracle, rng, written, moves = Oracle(tokens), random.Random(0), [""] * 8, 0
    answers = cache(lambda fen: [ANSWERS[format](chess.Board(fen), move) for move in chess.Board(fen).legal_moves])
    for _ in range(steps):
        allowed = [oracle.allowed(answers(fen), text) for fen, text in zip(table.env.fens(), written, strict=True)]
        assert [offered(table, row) for row in range(8)] == allowed
        action = [rng.choice(sorted(each)) for each in allowed]
        td = table.step(action)
        assert not td["illegal"].any()
        written = ["" if td["moved"][row] else written[row] + oracle.pieces[action[row]] for row in range(8)]
        moves += td["moved"].sum()
        table.see(table.env.restart(td))
    assert moves >= 8


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        *((format, "bpe") for format in ANSWERS),
        ("pgn", "sentencepiece"),
        ("chessgpt", "sentencepiece"),
        ("pgn", "characters"),
    ],
)
def test_the_mask_is_exactly_the_tokens_that_continue_a_legal_move(format, kind):
    follow_the_mask(tokenizer(kind), format, 30, positions=POSITIONS, max_moves=3)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_the_mask_is_exact_for_real_tokenizers(name):
    try:
        tokens = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    follow_the_mask(tokens, "pgn", 8, random_plies=(0, 30))


def limited(*pieces, eos="</s>"):
    """A tokenizer with these tokens and no others."""
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in dict.fromkeys(["<unk>", "</s>", *pieces])], 0))
    backend.decoder = decoders.Fuse()
    return TokenizersBackend(tokenizer_object=backend, eos_token=eos, unk_token="<unk>")


def test_a_token_that_leads_into_a_dead_end_is_not_offered():
    tokens = limited(*"Pile 13:;a", " one", " t", " th", " two", "hree")
    table = Table(make(Nim(), tokens, legal_only=True))
    assert set(tokens.convert_ids_to_tokens(offered(table))) == {" one", " t", " two"}


def test_without_eos_white_space_ends_a_move():
    table = Table(make(Nim(), limited(*LETTERS, eos=None), legal_only=True))
    table.type(" two")
    (end,) = offered(table)
    assert table.step(end)["moved"].item()


def test_an_attempt_that_has_gone_astray_may_only_end():
    table = Table(make(legal_only=True))
    table.type(" Q")
    assert offered(table) == {table.vocabulary.eos}


def test_with_reasoning_the_mask_applies_once_the_answer_is_open():
    style = Template("{position}?", answer="Take: {move}.", reasoning=9)
    table = Table(make(Nim(), format=style, legal_only=True, positions=["2/0"]))
    assert not table.type("Hm. Take")["answering"].item()
    for text, letters in [(":", " "), (" ", "ot"), ("t", "w"), ("wo", ".")]:
        assert table.type(text)["answering"].item()
        assert set(tokenizer().convert_ids_to_tokens(offered(table))) == set(letters)
    assert table.type(".")["moved"].item() and not table.td["answering"].item()


@pytest.mark.parametrize(
    ("missing", "format"), [("N", "pgn"), ("#", "pgn"), (".", "pgn"), ("/", "fen"), ("*", "squares")]
)
def test_a_tokenizer_that_cannot_spell_the_format_is_refused(missing, format):
    with pytest.raises(InputError, match=f"cannot spell .*[{missing}]"):
        make(tokens=limited(*LETTERS.replace(missing, "")), format=format)


def test_a_tokenizer_that_cannot_end_a_move_is_refused():
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["[UNK]", "e4", "nf3", "1"])}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(InputError, match="neither EOS nor white space"):
        make(tokens=TokenizersBackend(tokenizer_object=backend, unk_token="[UNK]"))


def test_the_chat_format_needs_a_chat_template():
    with pytest.raises(InputError, match="no chat template"):
        make(tokens=limited(*LETTERS), format="chat")
