import json

import pytest

from llmenv import InputError, train
from llmenv.games import Starts
from llmenv.training.config.recipe import built_in, flatten, load_recipe, parse_override, validate
from llmenv.training.config.settings import TrainConfig
from tests.support import models
from tests.support.runs import ROOT, SMALL, build

RECIPE = 'base = "openings"\niterations = 7\n\n[ppo]\nlr = 3e-5  # Süß\n\n[positions]\nfile = "games.pgn"\n'


@pytest.mark.parametrize("name", built_in())
def test_built_in_recipes_have_a_time_budget_unless_their_results_are_to_be_repeatable(name):
    recipe = load_recipe(name, {})
    assert (recipe.iterations if name in ("pretrained", "puzzles") else recipe.minutes) > 0


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_builds_on_its_base(tmp_path, encoding, end):
    (tmp_path / "mine.toml").write_bytes(RECIPE.replace("\n", end).encode(encoding))
    settings = load_recipe(tmp_path / "mine.toml", {"ppo.envs": 16})
    assert (settings.iterations, settings.minutes, settings.ppo.lr, settings.ppo.envs) == (7, None, 3e-5, 16)
    assert settings.model.name == "distilbert/distilgpt2"
    assert settings.positions.file == str(tmp_path / "games.pgn")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[ppo]\nlr = ", "not valid TOML"),
        ("lr = 1", "did you mean warmup.lr or ppo.lr"),
        ("[ppo]\nlr = nan", "finite"),
        ("[ppo]\nenvs = true", "cannot be true or false"),
        ('[model]\nadd_tokens = [""]', "at least 1 character"),
        ("[ppo]\nenvs = 12", "multiple of ppo.group"),
        ("minutes = 1\niterations = 1", "not both"),
        ("format_version = 3", "newer llmenv"),
        ("[positions]\nplies = [9, 1]", "low <= high"),
        ("# Nothing\n", "empty"),
    ],
)
def test_a_bad_recipe_is_refused_by_name_and_cause(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        load_recipe(tmp_path / "mine.toml", {})


def test_overrides_are_toml_or_text():
    texts = ["ppo.lr=1e-4", "positions.plies = [1, 9]", "env.opponent=uci:stockfish,skill=1", "model.name=2024"]
    assert [parse_override(text)[1] for text in texts] == [1e-4, [1, 9], "uci:stockfish,skill=1", "2024"]


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "recipes.md").read_text()
    assert [key for key in flatten(TrainConfig(iterations=0).model_dump()) if f"`{key}`" not in page] == []


def test_a_file_replaces_the_bases_mix_of_starts_but_not_the_users(tmp_path):
    def positions(recipe, **settings):
        settings = {f"positions.{name}": value for name, value in settings.items()}
        return load_recipe(recipe, settings | {"positions.file": "mine.pgn"}).positions

    for name in built_in():
        found = positions(name)
        assert (found.plies, found.random_plies, found.random_share) == ((0, 200), (0, 0), 0)
        assert found.greedy_share == found.endgame_share == 0
    (tmp_path / "mine.toml").write_text('base = "openings"\n[positions]\nplies = [2, 4]\nrandom_plies = [0, 1]')
    found = positions(tmp_path / "mine.toml")
    assert (found.plies, found.random_plies) == ((2, 4), (0, 1))
    assert positions("openings", random_share=0.5).plies == (0, 9)


def test_a_run_stored_in_version_1_keeps_its_mix_its_misspelling_and_its_notation():
    stored = flatten(load_recipe("moves", {"positions.file": "mine.pgn"}).model_dump())
    stored |= {"format_version": 1, "positions.random_share": 0.6, "positions.plies": [0, 9]}
    config = validate(
        stored | {"prompt.text": "{postion} {legal_moves}"}, {"positions.file": "mine.pgn"}, "recipe.json"
    )
    assert (config.positions.random_share, config.positions.plies) == (0.6, (0, 9))
    assert validate(flatten(config.model_dump()), {}, "recipe.json") == config
    player = build(**{"prompt.text": config.prompt.template, "prompt.format": config.prompt.format}).validator.player
    assert player.renderer.notation is player.game.notation("san")
    assert "{postion} Na3" in player.tokenizer.decode(player.prompts(Starts.of(player.game))[0])


def test_a_recipe_whose_base_is_strong_builds_on_games(tmp_path):
    (tmp_path / "mine.toml").write_text('format_version = 1\nbase = "strong"')
    assert load_recipe(tmp_path / "mine.toml", {}) == load_recipe("games", {})


SECRETS = {
    "env.opponent": "uci:x,token=hunter2",
    "env.opponents": ["random", "uci:x,token=hunter2"],
    "evaluation.opponent": "uci:x --token hunter2",
    "warmup.teacher": "uci:x,token=hunter2",
    "reward.engine_player": "uci:x,token=hunter2",
    "prompt.chat_options.hf_token": "hunter2",
}


@pytest.mark.parametrize(("key", "value"), [*SECRETS.items(), ("env.opponents", "uci:x,token=hunter2")])
def test_a_secret_is_refused_unseen_even_where_it_is_never_used(key, value, tmp_path):
    settings = SMALL | {"warmup.steps": 0, "prompt.format": "chat", key: value}
    with pytest.raises(InputError, match=r"secret|takes no key") as caught:
        train("moves", out=tmp_path / "run", settings=settings)
    assert "hunter2" not in str(caught.value) and not list(tmp_path.iterdir())


def test_a_run_that_stored_secrets_resumes_without_them(tmp_path, capsys):
    model, run = models.save_model(tmp_path / "model"), tmp_path / "run"
    settings = SMALL | {"iterations": 1, "warmup.steps": 0, "model.name": model, "prompt.format": "chat"}
    train("moves", out=run, settings=settings | {"prompt.chat_options.effort": "low"})
    stored = json.loads((run / "recipe.json").read_text()) | {"format_version": 1}
    stored["prompt"]["chat_options"]["hf_token"] = "hunter2"
    stored["reward"]["engine_player"] = "uci:x,token=hunter2"
    (run / "recipe.json").write_text(json.dumps(stored))
    train(resume=run, settings={"iterations": 2, "prompt.chat_options.hf_token": "hunter2"})
    assert json.loads((run / "recipe.json").read_text())["prompt"]["chat_options"] == {"effort": "low"}
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert "hunter2" not in str(capsys.readouterr())


@pytest.mark.parametrize(("version", "expected"), [(1, None), (2, 0)])
def test_no_reasoning_is_a_setting_except_in_version_1(tmp_path, version, expected):
    (path := tmp_path / "mine.toml").write_text(f"format_version = {version}\nprompt.reasoning = 0")
    stored = {"format_version": version, "iterations": 1, "prompt.reasoning": 0}
    for config in (load_recipe(path, {}), validate(stored, {}, ""), validate(stored, {"prompt.reasoning": 0}, "")):
        assert config.prompt.reasoning == expected
    assert load_recipe(path, {"prompt.reasoning": 0}).prompt.given() == {"reasoning": 0}


def test_a_format_replaces_the_prompt_of_a_recipe_that_names_none():
    assert load_recipe("puzzles", {"prompt.format": "fen"}).prompt.given() == {"format": "fen"}
    assert load_recipe("chat", {"prompt.format": "chat"}).prompt.template.startswith("Moves:")
