import csv
import json
import random
import re
import time

import chess
import pytest

from llmenv.games.chess.replies import Reason, judge, judge_move

START = chess.STARTING_FEN
AFTER_E4_E5_NF3 = "rnbqkbnr/pppp1ppp/8/4p3/4P3/5N2/PPPP1PPP/RNBQKB1R b KQkq - 1 2"
BUSY = "r3k3/6P1/8/3pP3/8/2n5/1P1B4/R3K2R w KQq d6 0 20"


def random_boards(count):
    rng, board = random.Random(0), chess.Board()
    for _ in range(count):
        for _ in range(5):
            if board.is_game_over():
                board = chess.Board()
            board.push(rng.choice(list(board.legal_moves)))
        yield board.copy(stack=False)


def test_exactly_the_san_of_legal_moves_is_standard():
    earlier = set()
    for board in random_boards(120):
        accepted = {}
        for move in board.legal_moves:
            san = board.san(move)
            accepted |= dict.fromkeys([san, san.rstrip("+#"), san.replace("#", "+")], move.uci())
            assert judge_move(board, move.uci()).move == judge_move(board, board.lan(move)).move == move.uci()
        for word in {*accepted, *earlier, *(word.rstrip("+#") + "+" for word in accepted)}:
            verdict = judge(board, word)
            assert verdict.standard == (word in accepted), (board.fen(), word)
            try:
                expected = ("legal", board.parse_san(word).uci())
            except chess.AmbiguousMoveError:
                expected = ("ambiguous", None)
            except chess.IllegalMoveError:
                expected = ("illegal", None)
            assert (verdict.verdict, verdict.move) == expected, (board.fen(), word)
        earlier = set(accepted)


@pytest.mark.parametrize(
    ("move", "spellings"),
    [
        ("e1g1", ["0-0", "o-o", "O–O", "OO", "e1g1", "e1h1", "Ke1g1", "O-O+"]),
        ("g7g8q", ["g8Q", "g8=q", "g8(Q)", "g8 = Q", "g7g8q", "g8=♕", "g8=Q#"]),
        ("d2c3", ["Bc3", "Bdxc3", "Bd2-c3", "♗×c3", "Bxc3!", "Bxc3+", "D2C3", "bd2c3", "d2 to c3"]),
        ("e5d6", ["ed6", "exd6 e.p.", "exd6ep", "Pexd6"]),
        ("a1a5", ["ra5", "Rxa5", "R1a5"]),
    ],
)
def test_lenient_spellings_are_legal_but_not_standard(move, spellings):
    for word in spellings:
        verdict = judge(BUSY, word)
        assert (verdict.verdict, verdict.move, verdict.standard) == ("legal", move, False), word


def test_a_small_b_is_the_pawn_and_a_capital_the_bishop():
    assert judge(BUSY, "bxc3").move == "b2c3"
    assert judge(BUSY, "Bxc3").move == "d2c3"
    assert judge(BUSY.replace("1P1B4", "3B4"), "bxc3").reason == Reason.NO_SUCH_PIECE


@pytest.mark.parametrize(
    ("fen", "word", "reason", "piece"),
    [
        (BUSY, "Qd4", Reason.NO_SUCH_PIECE, "queen"),
        (START, "e4e5", Reason.NO_SUCH_PIECE, None),
        (START, "e7e5", Reason.NO_SUCH_PIECE, None),
        (START, "Bc4", Reason.UNREACHABLE, "bishop"),
        (START, "d1d1", Reason.UNREACHABLE, "queen"),
        (START, "e4=Q", Reason.UNREACHABLE, "pawn"),
        (BUSY, "Kg1", Reason.UNREACHABLE, "king"),
        (BUSY, "Ke2", Reason.KING_IN_CHECK, "king"),
        ("4r1k1/8/8/8/8/8/4N3/4K3 w - -", "Nc3", Reason.KING_IN_CHECK, "knight"),
        (BUSY, "O-O-O", Reason.CASTLING, "king"),
        (START, "e1g1", Reason.CASTLING, "king"),
        (BUSY, "g8", Reason.MISSING_PROMOTION, "pawn"),
        (BUSY, "g7g8", Reason.MISSING_PROMOTION, "pawn"),
        ("4k3/8/8/8/8/8/8/1N2KN2 w - -", "Nd2", Reason.AMBIGUOUS, "knight"),
        *[(START, word, Reason.MALFORMED, None) for word in ["", "--", "Z0", "0000", "e9", "resign", "1-0"]],
    ],
)
def test_a_failure_names_its_reason_and_piece(fen, word, reason, piece):
    verdict = judge(fen, word)
    kind = reason if reason in (Reason.AMBIGUOUS, Reason.MALFORMED) else "illegal"
    assert (verdict.verdict, verdict.reason, verdict.piece, verdict.move) == (kind, reason, piece, None)


@pytest.mark.parametrize(
    "reply",
    [
        "MOVE.",
        '"MOVE"',
        "1. MOVE",
        "1.MOVE e5 2. d4",
        "MOVE e5",
        "MOVE, developing and preparing d4.",
        "MOVE\n\nAfter e5 the best move is d4.",
        "<answer>MOVE</answer> although d4 is good too",
        "I answer as <answer>e4</answer> shows. <ANSWER> **1. MOVE** </ANSWER>",
        "<think>e4 or d4? <answer>e4</answer></think>MOVE",
        "<think>e4 looks good</think> <answer>\n```\nMOVE\n```",
        "<answer>MOVE</answer>\nFor example:\n```\nd4\n```",
        "e4 is fine.\n```san\nMOVE\n```",
        "```\n8 r n b q\n```\n```MOVE```\nLegal moves:\n```\ne4, d4, c4\n```",
        "```\n1. e4 e5\n```\nis dull, so I play MOVE.",
        r"So $\boxed{\text{MOVE}}$",
        '{"reasoning": "the best move is e4? No.", "move": "MOVE", "plan": "d4"}',
        '```json\n{"best_move": "MOVE"}\n```',
        "Best move: e4\nOn reflection it is weak.\n**Final Answer:** MOVE",
        "Final answer: e4. Wait, actually I'll play MOVE.",
        "### Final Move\n\n**MOVE**",
        "Move: MOVE\nPlan: d4, c4",
        "I considered **e4**, but **MOVE** keeps more options.",
        "The best move is MOVE. If Black replies d5, the best move is d4.",
        "My move is MOVE. Black's best move is then d5.",
        "I won't play e4. I'll play MOVE!",
        "e4 is illegal here, so I choose MOVE",
        "Candidates:\n1. e4 takes the centre\n2. d4 too\n\nMOVE",
        "Let's go for MOVE, to control e5 and d4.",
        "Considering all the options the best move for White is MOVE, not e4",
        "If e4 then e5 equalises, so my move is MOVE",
        "**MOVE** is the way to fight for d4 and e5.",
        "\x1b[32mMOVE\x1b[0m",
        "```\n<move>\nMOVE\n``` Done",
        "The pawn on e7 is weak; MOVE it is",
        "bestmove MOVE ponder e7e5",
        "MOVE<|im_end|>",
    ],
)
@pytest.mark.parametrize(("word", "move"), [("Nf3", "g1f3"), ("♘f3", "g1f3"), ("c2c3", "c2c3"), ("Qh5", None)])
def test_the_committed_move_is_judged_whether_or_not_it_is_legal(reply, word, move):
    verdict = judge(START, reply.replace("MOVE", word))
    assert (verdict.text, verdict.move) == (word, move)


@pytest.mark.parametrize(
    "reply",
    [
        "e4 or d4",
        "e4, d4, Nf3",
        "Both e4 and d4 are good.",
        "<answer>e4 or d4</answer>",
        "Final answer: e4 or d4",
        "I would not play e4.",
        "What about Nf3?",
        "Nf3 is not good.",
        "The knight goes to f3.",
        "<think>The best move is e4",
        "<think>The best move is e4</think>",
        "e4 is good. <answer>resign</answer>",
        "The best move is e4.\n```\n0000\n```",
        "I play e4. Final answer: pass",
        "1. e4 takes the centre\n2. d4 does too\n3. Nf",
        "Candidate move: e4\nIt takes the centre, whereas d4",
        "Black's move: e4 and then Nf3",
        "The options:\n- e4\n- d4",
        "The best move is e4. Wait, let me look at the",
    ],
)
def test_a_move_that_is_only_mentioned_is_not_taken(reply):
    assert judge(START, reply).verdict == "malformed"


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("1. e4 e5 2. Nf3 Nc6 3. Bb5 a6", "Nc6"),
        ('[Event "?"]\n\n1.e4 {best} e5\n2.Nf3 $1 Nc6 *', "Nc6"),
        ("The game goes on: 1. e4 e5 2. Nf3 Nc6", "Nc6"),
        ("```pgn\n1. e4 e5 2. Nf3 Nc6\n```", "Nc6"),
        ("1. e4 e5 2. Nf3 Ke6 3. d4 Nc6", "Ke6"),
        ("After 1. e4 e5 2. Nf3, the best move is Nc6. After Bb5, the best move is a6.", "Nc6"),
        ("2. Nf3 Nc6", "Nc6"),
        ("2... Nc6 3. Bb5", "Nc6"),
        ("2…Nc6", "Nc6"),
        ("...Nc6", "Nc6"),
        ("1... Nc6 2. Bb5 a6", "Nc6"),
        ("1. e4 e5 2. Nf3", ""),
        ("1. e4 e5 2. Nf3 3. d4 d6", ""),
    ],
)
def test_a_repeated_game_is_followed_to_the_position(reply, text):
    assert judge(AFTER_E4_E5_NF3, reply).text == text


def test_a_repeated_game_is_followed_when_the_fen_has_no_move_number():
    assert judge(AFTER_E4_E5_NF3.removesuffix(" 1 2"), "1. e4 e5 2. Nf3 Nc6 3. Bb5").text == "Nc6"


@pytest.mark.parametrize(
    ("reply", "markers"),
    [
        ("Final answer: e4. I choose Nf3! Then d4.", ("I choose ", "!")),
        ("e4? I choose Nf3", ("I choose ", "!")),
        ("|e4| no, |Nf3| then d4", ("|", "|")),
        ("Nf3 END e4", ("", " END")),
    ],
)
def test_markers_outrank_other_signs(reply, markers):
    assert judge(START, reply, markers=markers).move == "g1f3"


@pytest.mark.parametrize(
    "unit",
    [
        " ",
        "a",
        "1",
        ".",
        "*",
        "{",
        "```",
        "<answer>",
        "e4 ",
        "1. ",
        "**e4** ",
        "Move: e4\n",
        "final answer: ",
        "1. e4\n",
        "[a]",
        "\\text{",
        "e4<think></think>",
    ],
)
def test_time_is_linear_in_the_length_of_an_odd_reply(unit):
    start = time.process_time()
    judge(START, "so " + unit * (100_000 // len(unit)) + " x")
    assert time.process_time() - start < 2


def test_replies_that_another_harness_accepted_give_the_same_move(data):
    rows = map(json.loads, (data / "answers" / "chessarena.jsonl").read_text("utf-8").splitlines())
    accepted = [row for row in rows if row["source_verdict"] == "successful move"]
    assert len(accepted) == 125
    assert [judge(row["fen"], row["answer"]).move for row in accepted] == [r["source_move"] for r in accepted]


def test_real_continuations_give_the_move_under_the_positions_number(data):
    with (data / "answers" / "pgn-continuations.csv").open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["answer"].startswith("1. ")]
    assert len(rows) > 100
    for row in rows:
        board = chess.Board(row["fen"])
        white = "" if board.turn == chess.WHITE else r"\S+\s+"
        written = re.search(rf"\b{board.fullmove_number}\.\s+{white}([A-Za-z][\w=+#-]+)", row["answer"])
        assert judge(board, row["answer"]).text == (written[1] if written else "")


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("<think>Say <answer>d4</answer>, or else", None),
        ("<think>Say <answer>d4</answer>.</think><answer>e4</answer>", "e2e4"),
        ("Say <answer>d4</answer>. No.</think>\nNf3", "g1f3"),
        ("<answer>e4</answer><analysis>Then d4.</analysis>", "e2e4"),
        ("<seed:think>d4</seed:think>e4", "e2e4"),
        ("[THINK]Final answer: d4[/THINK]c4", "c2c4"),
        (
            "<|channel|>analysis<|message|>I play d4.<|end|><|start|>assistant<|channel|>final<|message|>c4<|return|>",
            "c2c4",
        ),
        ("<|channel|>analysis<|message|>I play d4.", None),
        ("<|channel>thought\nI play d4.<channel|>c4", "c2c4"),
        ("analysisI play d4.assistantfinalc4", "c2c4"),
        ("analysis: I play d4.", "d2d4"),
        ("N f3", "g1f3"),
        ("My move is N c3.", "b1c3"),
        ("<plan>d4 is solid, then c4.</plan>\n<pick>Nf3</pick>", "g1f3"),
        ('<reply><why>Not d4.</why><do kind="san">Nf3</do></reply>', "g1f3"),
        ("<idea>d4</idea><idea>c4</idea>", None),
    ],
)
def test_reasoning_is_not_the_answer_and_a_last_tag_may_have_any_name(reply, move):
    assert judge(chess.STARTING_FEN, reply).move == move


def test_the_collected_cases(data):
    cases = list(map(json.loads, (data / "cases/replies.jsonl").read_text().splitlines()))
    assert [judge(case["fen"], case["answer"]).move for case in cases] == [case["expected"] for case in cases]


LADDER = "3r2k1/5ppp/8/8/8/8/2R2PPP/2R3K1 w - - 0 1"


@pytest.mark.parametrize(
    ("fen", "reply", "move"),
    [
        (LADDER, "The rook on d8 is overloaded. [LINE]Rc8 Rxc8 Rxc8#[/LINE]", "c2c8"),
        (LADDER, "Not h3 or g3. <solution>1. Rc8 Rxc8 2. Rxc8#</solution>", "c2c8"),
        (START, "Both e4 and d4 are good. [PICK] d4 [/PICK]", "d2d4"),
        (START, "Here they are: [LEGAL]e4 d4 c4[/LEGAL]", None),
        (LADDER, "A rook is given up, and White plays **Rxc8#**.\n\n1. Rc8 Rxc8\n2. Rxc8#", "c2c8"),
        (LADDER, "First I play Rc8. Then I play Rxc8#.", "c2c8"),
        (LADDER, "The best move is h3.\nThe main line:\n1. Rc8 Rxc8 2. Rxc8#", "h2h3"),
        (LADDER, "It would be nice if this worked:\n1. Rc8 Rxc8 2. Rxc8#", None),
        (START, "The solution:\n1. e4\n2. d4", None),
        (START, "It eyes e5 and d4 is next.\nmake_move g1f3", "g1f3"),
        (START, 'Both e4 and d4 are good.\nplay_move("e2e4")', "e2e4"),
        (START, "Plans:\n- Play e4\n- Play d4", None),
        (AFTER_E4_E5_NF3, "The pawn needs a guard:\n\n**2... Nc6**\n\nNow 3. Bb5 a6 is usual.", "b8c6"),
        (AFTER_E4_E5_NF3, "Let me consider:\n\n2... f6\n\nNow 3. Nxe5 fxe5 and", None),
        (AFTER_E4_E5_NF3, "First:\n2... f6\nis weak. Second:\n2... d6\nis", None),
        (AFTER_E4_E5_NF3, "So far Nf3 and e5. It goes on:\n3. Bb5\nand so on", None),
        (START, r"e4 and d4 are good. Final answer: \(\mathbf{d4}\)", "d2d4"),
        (START, r"e4 and d4 are good. $\text{Final answer: } \textbf{Nf3}$", "g1f3"),
        (BUSY, "RA5", "a1a5"),
        (BUSY, "EXD6", "e5d6"),
        (BUSY, "G8=Q+", "g7g8q"),
        (BUSY, "BE3", "d2e3"),
        (BUSY, "BXC3", None),
        (START, "<think>a</think>I play c4.<think>b</think>Over to you!", "c2c4"),
        (START, "<answer>c4</answer><think>b</think>d4", "d2d4"),
        (START, "<answer>c4</answer><think>b</think>Sorry, that is wrong.", None),
        (START, "Options:\n- The flank.\n- White plays h4.\n- That is slow, and", None),
        (START, "- The flank:\n  - We play h4.\n  - That is slow, and", None),
        (START, "Options:\n- h4 is slow.\n\nSo White plays e4.", "e2e4"),
    ],
)
def test_the_choice_is_told_from_the_analysis_around_it(fen, reply, move):
    assert judge(fen, reply).move == move


@pytest.mark.parametrize(
    "reply", ["{} g1 to f3", "I move my {} from g1 to f3.", "Final answer: g1f3 ({})", "I play Nf3 with the {}."]
)
def test_an_answer_that_names_the_wrong_piece_is_no_move(reply):
    assert judge(START, reply.format("knight")).move == "g1f3"
    assert judge(START, reply.format("bishop")).move is None


@pytest.mark.parametrize("word", ["Bg1f3", "BG1F3", "Pg1f3", "♙g1f3", "♗g1-f3"])
def test_a_wrong_piece_letter_is_no_move(word):
    assert judge(START, word).reason == Reason.NO_SUCH_PIECE


def test_a_captured_piece_is_not_taken_for_the_mover():
    assert judge(BUSY, "Take the knight **Bxc3**").move == "d2c3"
