import pytest
import torch

from llmenv.games import Games
from llmenv.games.chess import Chess
from llmenv.games.player import as_player
from llmenv.training.collection.opponents import Opponents
from llmenv.training.config.settings import EnvConfig
from tests.support.runs import WINDOWS, build


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def test_a_league_replaces_its_oldest_copy_and_then_plays_differently():
    trainer = build(**WINDOWS | {"env.opponent": "self", "env.league": 2, "env.freeze_every": 2, "ppo.lr": 0.3})
    league, games = trainer.opponents.league, Games(Chess(), 64)
    games.reset(games.live)
    model, ages, replies = [], [], []
    for trainer.progress.iterations in range(5):
        model.append(weights(trainer.learner.actor))
        trainer.iterate(0.0)
        ages.append([[torch.equal(weights(each.model), old) for old in model].index(True) for each in league.copies])
        replies.append(league(games, games.live).tolist())
    assert ages == [[0, 0], [0, 0], [0, 2], [0, 2], [4, 2]]
    assert replies[0] == replies[1] != replies[2] == replies[3] != replies[4]


def lineup(**options):
    players = [as_player(lambda games, mask, code=code: torch.full_like(games.played, code)) for code in (0, 1, 2)]
    return Opponents(players, EnvConfig(**options), None)


def shares(opponents):
    games = Games(Chess(), 4000)
    games.reset(games.live)
    return (opponents(games, games.live).bincount(minlength=3) / len(games)).tolist()


def test_opponents_are_met_by_weight():
    assert shares(lineup(weights=(1, 2, 5))) == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.03)


def test_the_next_opponent_joins_once_the_model_scores_enough():
    opponents = lineup(promote_at=0.7)
    opponents.record(200, wins=0.5, losses=0.2)
    opponents.record(150, wins=1.0, losses=0.0)
    assert shares(opponents) == [1, 0, 0]
    opponents.record(50, wins=0.0, losses=1.0)
    assert shares(opponents) == pytest.approx([0.5, 0.5, 0], abs=0.03)


def test_a_new_pool_of_starts_keeps_the_games_in_progress():
    trainer = build(**WINDOWS | {"env.max_moves": 50, "positions.refresh": 1, "model.format": "pgn"})
    games = trainer.collector.env.games
    trainer.collect(0)
    before, pool = games.records(), games.starts.records()[:9]
    trainer.collect(1)
    assert games.starts.records()[:9] != pool
    for old, new in zip(before, games.records(), strict=True):
        assert len(new.moves) > len(old.moves) and new.moves[: len(old.moves)] == old.moves
