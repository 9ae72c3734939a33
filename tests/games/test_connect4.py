import random

import pytest
import torch

import llmenv
from llmenv import InputError
from llmenv.common.files.skips import Skips
from llmenv.games import Games, Record, Starts
from llmenv.games.connect4 import Connect4
from llmenv.policies import GreedyPlayer, RandomLegal
from tests.support.models import tokenizer

GAME = Connect4()
DRAWN = "547125662261271266215743771576315353334444"


class Oracle:
    """Connect Four the slow way, on a dict of cells."""

    def __init__(self, columns=""):
        self.discs, self.won = {}, False
        for column in columns:
            self.play(column)

    def legal(self):
        return [] if self.won else [str(x + 1) for x in range(7) if (x, 5) not in self.discs]

    def play(self, column):
        x, disc = int(column) - 1, "xo"[len(self.discs) % 2]
        y = next(y for y in range(6) if (x, y) not in self.discs)
        self.discs[x, y] = disc
        lines = [
            [self.discs.get((x + n * dx, y + n * dy), ".") for n in range(-3, 4)]
            for dx, dy in [(1, 0), (0, 1), (1, 1), (1, -1)]
        ]
        self.won = any(disc * 4 in "".join(line) for line in lines)

    def diagram(self):
        return "/".join("".join(self.discs.get((x, y), ".") for x in range(7)) for y in range(5, -1, -1))

    def ending(self):
        return "four in a row" if self.won else "" if self.legal() else "full board"


def test_random_games_match_a_plain_oracle():
    rng, oracles, state = random.Random(0), [Oracle() for _ in range(600)], GAME.parse([None] * 600)
    endings, drawn = set(), oracles[0]
    while oracles:
        moves = [DRAWN[len(o.discs)] if o is drawn else rng.choice(o.legal()) for o in oracles]
        for oracle, move in zip(oracles, moves, strict=True):
            oracle.play(move)
        state = GAME.play(state, torch.tensor([int(move) for move in moves]))
        assert GAME.describe(state) == [oracle.diagram() for oracle in oracles]
        assert GAME.list_moves(state) == [oracle.legal() for oracle in oracles]
        assert [GAME.endings[n].name for n in state.ending] == [oracle.ending() for oracle in oracles]
        pairs = set(zip(GAME.describe(state), GAME.fingerprint(state).tolist(), strict=True))
        assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
        endings |= {oracle.ending() for oracle in oracles}
        oracles, state = [o for o in oracles if o.legal()], state.take(state.count.nonzero().flatten())
    assert endings == {"", "four in a row", "full board"}


@pytest.mark.parametrize("columns", ["", "4", "4453", "1212121", "111111", DRAWN])
def test_columns_and_diagrams_give_the_same_position(columns):
    oracle = Oracle(columns)
    state = GAME.parse([columns, oracle.diagram()])
    assert GAME.describe(state) == [oracle.diagram()] * 2
    assert GAME.list_moves(state) == [oracle.legal()] * 2
    assert [GAME.endings[n].name for n in state.ending] == [oracle.ending()] * 2
    assert state.ply.tolist() == [len(columns)] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("48", "expected columns from 1 to 7"),
        ("1111111", "column 1 is full at move 7"),
        ("12121212", "over before move 8"),
        ("......./" * 4 + "..x..../o......", "floats in column 3"),
        ("......./" * 5 + "oo....x", "cannot have 1 discs when o has 2"),
        ("......./" * 4 + "ooo..../xxxx..o", "o has moved after x won"),
    ],
)
def test_a_bad_position_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        GAME.parse([text])


def test_the_grid_is_seen_from_the_mover_and_the_drawing_is_not():
    state = GAME.parse(["1", "12"])
    assert GAME.cells(state)[:, -7:].tolist() == [[2, 0, 0, 0, 0, 0, 0], [1, 2, 0, 0, 0, 0, 0]]
    assert GAME.render(state)[0].endswith("\n. . . . . . .\nx . . . . . .\n1 2 3 4 5 6 7")


def test_greedy_takes_a_win():
    games = Games(GAME, 2, Starts.of(GAME, ["121212", "1525257"]), in_order=True)
    assert GreedyPlayer()(games, games.live).tolist() == [1, 5]


def test_positions_come_from_a_file_and_bad_lines_are_reported(tmp_path):
    path, skips, diagram = tmp_path / "positions.txt", Skips(), Oracle("44").diagram()
    path.write_text(f"# moves and score\n4453 -2\n\n99\n{diagram}\n1212121\n")
    starts = Starts.from_file(GAME, path, skips=skips)
    assert starts.records() == [Record(None, tuple("4453")), Record(diagram)]
    assert [skip.line for skip in skips.first] == [4]


@pytest.mark.parametrize("format", ["grid", "transcript", "chat"])
def test_the_token_env_plays_whole_games(format):
    env = llmenv.make(GAME, tokenizer(), num_envs=8, format=format, max_moves=21)
    policy, td, total = RandomLegal(env), env.reset(), torch.zeros(8)
    while not td["done"].all():
        td = env.step(policy(td))["next"]
        total += td["reward"][:, 0]
    oracles = [Oracle(record.moves) for record in env.games.records()]
    assert env.fens() == [oracle.diagram() for oracle in oracles]
    assert total.tolist() == [oracle.won * (1 if len(oracle.discs) % 2 else -1) for oracle in oracles]


@pytest.mark.parametrize("format", ["grid", "transcript"])
def test_a_step_reads_nothing_back_from_the_device(format):
    env = llmenv.make(GAME, tokenizer(), num_envs=3, format=format, opponent="greedy", legal_only=True, device="meta")
    td = env.fake_tensordict().exclude("next")  # TorchRL's `reset` reads `done` back, and `restart` does not.
    td = env.step(RandomLegal(env)(env.restart(td)))["next"]
    assert td["tokens"].is_meta and td["reward"].shape == (3, 1)
