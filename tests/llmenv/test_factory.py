import chess
import numpy as np
import pytest
import torch

import llmenv
from llmenv import InputError
from tests.support.games import Nim, TicTacToe
from tests.support.models import tokenizer

ENDGAME = "8/8/4k3/8/8/3K4/4P3/8 b - - 3 40"


def started(**options):
    env = llmenv.make("chess", tokenizer(), **options)
    env.reset()
    return env


def test_a_step_has_the_documented_keys_shapes_and_types():
    env = started(num_envs=3)
    td = env.step(env.reset().set("action", torch.zeros(3, dtype=torch.int64)))["next"]
    assert {key: value.dtype for key, value in td.items()} == (
        dict.fromkeys(["moved", "illegal", "done", "terminated", "truncated"], torch.bool)
        | dict.fromkeys(["keep", "tokens", "count", "ply"], torch.int32)
        | dict.fromkeys(["reward", "score", "material"], torch.float32)
    )
    assert {value.shape for value in td.exclude("tokens").values()} == {(3, 1)}
    assert env.fens() == [chess.STARTING_FEN] * 3


def test_positions_are_a_fen_a_list_or_a_file(tmp_path):
    path = tmp_path / "my positions.fen"
    path.write_text(ENDGAME)
    for positions in (ENDGAME, [ENDGAME], path, str(path)):
        assert started(positions=positions).fens() == [ENDGAME]


def test_a_playable_position_that_no_game_can_reach_is_accepted():
    fen = "4k3/8/8/8/8/PPPPPPPP/PPPPPPPP/4K3 w - - 0 1"
    assert started(positions=fen).fens() == [fen]


def test_random_plies_are_a_number_or_a_range_on_top_of_the_positions():
    def plies(**options):
        return set(llmenv.make(Nim(), tokenizer(), num_envs=64, **options).reset()["ply"].flatten().tolist())

    assert plies(random_plies=3) == {3}
    assert plies(random_plies=(1, 3), positions=["50/10"]) == {11, 12, 13}


def test_numpy_integers_serve_as_seeds():
    def piles(seed):
        env = llmenv.make(Nim(), tokenizer(), num_envs=8, color="second", seed=seed)
        env.reset()
        return env.fens()

    assert piles(np.int64(5)) == piles(5) != piles(6)
    assert piles(np.arange(8)) == piles(list(range(8)))


def test_a_tokenizer_is_loaded_from_its_folder_and_limits_the_context(tmp_path):
    tokens = type(tokenizer())(tokenizer_object=tokenizer().backend_tokenizer, eos_token="</s>", model_max_length=99)
    tokens.save_pretrained(tmp_path)
    assert llmenv.make(Nim(), tmp_path).max_context == 99
    assert llmenv.make(Nim(), tokens, max_context=50).max_context == 50
    assert llmenv.make(Nim(), tokenizer()).max_context is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"game": "go"}, "unknown game 'go'"),
        ({"game": TicTacToe}, "a Game"),
        ({"tokenizer": None}, "expected a Hugging Face tokenizer, not NoneType"),
        ({"format": "san"}, "unknown format 'san': chess has pgn"),
        ({"format": llmenv.Template("{position}", notation="lan")}, "unknown notation 'lan'"),
        ({"num_envs": 0}, "num_envs must be at least 1"),
        ({"num_envs": 2.5}, "num_envs .* whole number, not 2.5"),
        ({"max_moves": -1}, "max_moves must be at least 1"),
        ({"max_context": 0}, "max_context must be at least 1"),
        ({"penalty": float("nan")}, "penalty must be a finite number"),
        ({"color": "red"}, "color must be one of white, black"),
        ({"color": "black", "opponent": None}, "needs an opponent"),
        ({"opponent": 3}, "expected a player"),
        ({"on_illegal": "ignore"}, "retry, forfeit or random"),
        ({"positions": ["8/8/8 w - - 0 1"]}, "8/8/8"),
        ({"positions": "missing.pgn"}, "missing.pgn: no such file"),
        ({"positions": []}, "empty"),
        ({"random_plies": -2}, "from low to high"),
        ({"seed": [1, 2]}, "2 seeds for 1 games"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"device": "gpu"}, "unknown device"),
        ({"format": "fen", "compile": True}, "Prompt must run on the host"),
    ],
)
def test_bad_input_gets_a_one_line_error(options, cause):
    with pytest.raises(InputError, match=cause) as raised:
        llmenv.make(**{"game": "chess", "tokenizer": tokenizer()} | options)
    assert "\n" not in str(raised.value)
