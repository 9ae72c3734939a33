"""Compare the tensor rules with python-chess: legal moves, SAN, next position and outcome.

python -m benchmarks.verify_rules GAMES.pgn [MORE.pgn ...] --positions 100000
"""

import argparse
import itertools
import random
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import chess
import torch

from llmenv.games.chess import Chess, read_games

BATCH = 128


def ending(board: chess.Board) -> str:
    """Why the game is over. python-chess's `claim_draw` would end it a ply early."""
    tests = {
        "checkmate": board.is_checkmate,
        "insufficient material": board.is_insufficient_material,
        "stalemate": board.is_stalemate,
        "fifty moves": lambda: board.halfmove_clock >= 100,
        "threefold repetition": lambda: board.is_repetition(3),
    }
    return next((name for name, holds in tests.items() if holds()), "")


def random_games(seed: int, fen: str = chess.STARTING_FEN, plies: int = 1000) -> Iterator[chess.Board]:
    rng = random.Random(seed)
    while True:
        board = chess.Board(fen)
        while len(board.move_stack) < plies and not ending(board):
            board.push(rng.choice(list(board.legal_moves)))
        yield board


def real_games(paths: Sequence[str]) -> Iterator[chess.Board]:
    """The files' games, one from each in turn."""
    for game in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(read_games, paths)))):
        board = chess.Board(game.start or chess.STARTING_FEN)
        for move in game.moves:
            board.push(move)
        yield board


def compare(games: Sequence[chess.Board]) -> Counter[str]:
    """Replay the games side by side. Returns counts of what was seen, and raises at the first difference."""
    rules, seen = Chess(), Counter[str]()
    pairs = [(game.root(), game.move_stack) for game in games]
    state, words = rules.parse([board.fen() for board, _ in pairs]), rules.notation("uci").words
    for ply in itertools.count():
        codes = rules.legal(state, max(1, int(state.count.max()))).tolist()
        columns = (rules.describe(state), state.ending.tolist(), codes, rules.list_moves(state, "san", marks=True))
        going, moves = [], []
        for row, ((board, line), fen, end, legal, san) in enumerate(zip(pairs, *columns, strict=True)):
            uci = [words[code] for code in legal if code]
            ours = (fen, rules.endings[end].name, sorted(zip(uci, san, strict=True)))
            theirs = (board.fen(), ending(board), sorted((move.uci(), board.san(move)) for move in board.legal_moves))
            if ours != theirs:
                raise AssertionError(f"after {ply} plies from {board.root().fen()}:\n{ours}\npython-chess:\n{theirs}")
            seen.update({"positions": 1, "moves": len(uci)} | ({theirs[1]: 1} if end else {}))
            if ply < len(line):
                going.append(row)
                moves.append(legal[uci.index(line[ply].uci())])
                board.push(line[ply])
        if not going:
            break
        pairs, state = [pairs[row] for row in going], rules.play(state.take(torch.tensor(going)), torch.tensor(moves))
    return seen


def compare_at_least(positions: int, games: Iterable[chess.Board]) -> Counter[str]:
    chosen, total = [], 0
    for game in games:
        chosen.append(game)
        if (total := total + len(game.move_stack) + 1) >= positions:
            break
    return sum((compare(chosen[start : start + BATCH]) for start in range(0, len(chosen), BATCH)), Counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="PGN files, which supply half of the positions")
    parser.add_argument("--positions", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options, began = parser.parse_args(), time.process_time()
    real = compare_at_least(options.positions // 2, real_games(options.files))
    made_up = compare_at_least(options.positions - real["positions"], random_games(options.seed))
    for name, counts in {"real games": real, "random games": made_up}.items():
        print(f"{name}: {', '.join(f'{count:,} {what}' for what, count in counts.most_common()) or 'none'}")
    print(f"No difference from python-chess {chess.__version__} ({time.process_time() - began:.0f} s of CPU time).")


if __name__ == "__main__":
    main()
