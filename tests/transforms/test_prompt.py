"""What the model sees in each format, against what python-chess would write."""

import re
from itertools import product

import chess
import pytest

from llmenv import InputError, Template
from llmenv.games import Record
from llmenv.policies import RandomLegal
from tests.support.envs import Scripted, Sloppy, Table, flags, make
from tests.support.games import Nim
from tests.support.models import random_game, tokenizer

OTHER_KINDS, SPACED = ["sentencepiece", "characters"], ["squares", "chessgpt", "pgn", "fen"]
BLACK_TO_MOVE = "r3k2r/pP4pp/8/8/3pP3/8/P5pP/R3K2R b KQkq e3 0 99"
ASK = "{side} to play {position}\n{board}\nSo far: {history}\nOptions: {legal_moves} {{other}}\n"


def movetext(board):
    """The game so far, and the number of a move that White is about to make."""
    root = board.root()
    header = "" if root.fen() == chess.STARTING_FEN else f'[FEN "{root.fen()}"]\n\n'
    if not board.move_stack:
        return f"{header}{root.fullmove_number}{'.' if root.turn else '...'}"
    number = f" {board.fullmove_number}." if board.turn else ""
    return header + re.sub(r"\.\.\. ?", "... ", root.variation_san(board.move_stack)) + number


def chessgpt(board):
    text = re.sub(r"(?<=\.) ", "", movetext(board))
    return ("" if text.startswith("[") else ";") + text + ("" if text.endswith(".") else " ")


def uci(board):
    root = board.root().fen()
    start = "startpos" if root == chess.STARTING_FEN else f"fen {root}"
    return " ".join([f"position {start} moves", *map(chess.Move.uci, board.move_stack)])


def squares(board):
    view = board if board.turn else board.mirror()
    cells = [str(view.piece_at(square) or ".") for square in chess.SQUARES]
    for square in chess.scan_forward(view.clean_castling_rights()):
        cells[square] = "C" if square < 8 else "c"
    if view.has_legal_en_passant():
        cells[view.ep_square] = "*"
    return "".join(cells) + ">"


def chat(board):
    return (
        f"[user]\nYou are playing chess as {chess.COLOR_NAMES[board.turn]}. The position in FEN is {board.fen()}\n"
        "Give your move in standard algebraic notation between <answer> and </answer>.\n[assistant]\n<answer>"
    )


def ask(board):
    replay = board.root()
    history = " ".join(replay.san_and_push(move) for move in board.move_stack)
    drawing = "".join(f"{8 - n} {rank}\n" for n, rank in enumerate(str(board).splitlines())) + "  a b c d e f g h"
    options = " ".join(sorted(board.san(move).rstrip("+#") for move in board.legal_moves))
    side = chess.COLOR_NAMES[board.turn]
    return f"{side} to play {board.fen()}\n{drawing}\nSo far: {history}\nOptions: {options} {{other}}\n"


def mirrored(board, move):
    flip = 0 if board.turn else 56
    return chess.Move(move.from_square ^ flip, move.to_square ^ flip, move.promotion).uci()


# The style, its prompt, and the text of an answer. An answer that ends in a space is ended by that.
FORMATS = {
    "pgn": ("pgn", movetext, lambda board, move: f" {board.san(move)} "),
    "chessgpt": ("chessgpt", chessgpt, lambda board, move: f"{board.san(move)} "),
    "uci": ("uci", uci, lambda board, move: f" {move.uci()} "),
    "fen": ("fen", lambda board: f"FEN: {board.fen()}\nMove:", lambda board, move: f" {board.san(move)} "),
    "squares": ("squares", squares, lambda board, move: f"{mirrored(board, move)} "),
    "chat": ("chat", chat, lambda board, move: f"{board.san(move)}</answer>"),
    "template": (
        Template(ASK, answer="I choose {move}!"),
        lambda board: ask(board) + "I choose",
        lambda board, move: f" {board.san(move)}!",
    ),
    "reasoning": (
        Template(ASK, answer="<m>{move}</m>", reasoning=20),
        ask,
        lambda board, move: f"Not e9 </m>. <m> {board.san(move)} </m>",
    ),
}


def board_of(record):
    board = chess.Board(record.start or chess.STARTING_FEN)
    for move in record.moves:
        board.push_uci(move)
    return board


@pytest.mark.parametrize(("name", "kind"), [*((name, "bpe") for name in FORMATS), *product(SPACED, OTHER_KINDS)])
def test_the_context_is_what_python_chess_would_write(name, kind):
    style, prompt, answer = FORMATS[name]
    opening = Record(None, tuple(move.uci() for move in random_game(1, 15).move_stack))
    for start, options in [
        (Record(), {"color": "black"}),
        (opening, {"color": "black", "on_illegal": "random"}),
        (Record(BLACK_TO_MOVE), {"opponent": None}),
    ]:
        table = Table(make(tokens=tokenizer(kind), format=style, positions=[start], **options))
        assert table.contexts[0].count(table.vocabulary.tokenizer.bos_token_id) == (kind == "sentencepiece")
        for turn in range(6):
            board = board_of(table.env.games.records()[0])
            assert table.text() == prompt(board)
            if table.td["done"].item():
                break
            if turn == 2:
                assert table.say("zz")["illegal"].item()
                continue
            moves = sorted(board.legal_moves, key=lambda move: (board.gives_check(move), len(board.san(move))))
            assert flags(table.type(answer(board, moves[-1])), "moved", "illegal") == (True, False)
            assert table.env.games.records()[0].moves[len(board.move_stack)] == moves[-1].uci()


def test_sampled_tokens_stay_in_the_context_as_they_were_sampled():
    table = Table(make(tokens=tokenizer("bpe"), opponent=Scripted("e5")))
    letters, before = [table.vocabulary.ids[letter][0] for letter in " Nf3"], len(table.contexts[0])
    assert letters != table.vocabulary.encode([" Nf3"])[0]
    for token in [*letters, table.vocabulary.eos]:
        table.step(token)
    assert table.contexts[0][before : before + 4] == letters


def test_reasoning_that_never_answers_is_an_illegal_attempt():
    table = Table(make(Nim(), format=Template("{position}?", answer="<{move}>", reasoning=5)))
    assert not table.type("a" * 5)["illegal"].item()
    assert table.type("a")["illegal"].item()
    assert table.say("<one")["illegal"].item()
    assert table.text() == "13/0?"


@pytest.mark.parametrize("format", ["pgn", "chessgpt", Template("{history}:")], ids=["pgn", "chessgpt", "history"])
def test_a_full_context_truncates_the_game_and_is_never_exceeded(format):
    table = Table(make(format=format, num_envs=6, max_context=70, color="alternate", penalty=0.0, on_illegal="random"))
    policy = Sloppy(table.env)
    while not table.td["done"].all():
        assert not table.step(policy(table.td.copy())["action"])["reward"].any()
        assert max(map(len, table.contexts)) <= 70
    assert table.td["truncated"].all() and not table.td["terminated"].any()
    assert min(map(len, table.contexts)) > 30
    assert all('[Result "*"]' in pgn for pgn in table.env.pgns())


@pytest.mark.parametrize("spare", [0, 12])
def test_a_prompt_that_outgrows_the_context_in_the_reset_truncates_the_game(spare):
    style = Template("{history}{history}{history}{history}:")
    limit = 1 + make(Nim(), format=style).format.room + spare
    table = Table(make(Nim(), format=style, color="second", opponent=Scripted("three"), max_context=limit))
    assert len(table.contexts[0]) <= limit
    assert flags(table.step(RandomLegal(table.env)(table.td.copy())["action"]), "truncated", "reward") == (True, 0)


def test_a_context_too_short_for_the_first_prompt_is_refused():
    with pytest.raises(InputError, match=r"need \d+ tokens, but the context holds 60"):
        make(format="squares", max_context=60)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"answer": "move"}, "exactly once"),
        ({"reasoning": -1}, "not -1"),
        ({"reasoning": 8, "answer": "Move: {move}"}, "both sides"),
    ],
)
def test_a_bad_template_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Template("{position}", **options)
