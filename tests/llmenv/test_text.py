import asyncio
import random

import chess
import pytest
import torch

import llmenv
from llmenv.integrations.pool import EnvPool
from tests.support import chats

OPTIONS = {"opponent": "greedy", "color": "random", "random_plies": (0, 6), "max_moves": 6, "material": 0.1}
OPTIONS |= {"legal": 0.2, "rewards": {"length": lambda turn: len(turn.history)}}


def pick(fen, rng, slips=0.3):
    board = chess.Board(fen)
    return "Kxh9" if rng.random() < slips else rng.choice(sorted(map(board.san, board.legal_moves)))


@pytest.mark.parametrize("on_illegal", ["retry", "random", "forfeit"])
@pytest.mark.parametrize("format", ["dialogue", "chat", "pgn", "fen"])
def test_the_same_seed_and_moves_give_the_prompts_and_rewards_of_the_token_env(format, on_illegal):
    tokenizer, options, rng = (
        chats.tokenizer(),
        OPTIONS | {"format": format, "on_illegal": on_illegal},
        random.Random(1),
    )
    text, tokens = llmenv.TextEnv("chess", **options), llmenv.make("chess", tokenizer, **options)
    tokens.set_seed(7)
    (messages, info), td, context, done = text.reset(seed=7), tokens.reset(), [], False
    chat = format in ("dialogue", "chat")
    while not done:
        context = context[: td["keep"].item()] + td["tokens"][0, : td["count"].item()].tolist()
        rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + "<answer>"
        assert tokenizer.decode(context) == (rendered if chat else messages[0]["content"])
        move, earned = pick(info["fen"], rng), 0
        for token in tokenizer.encode(f"{move}</answer>" if chat else f" {move}</s>"):
            context = context[: td["keep"].item()] + td["tokens"][0, : td["count"].item()].tolist()
            td = tokens.step(td.set("action", torch.tensor([token])))["next"]
            earned += td["reward"].item()
        messages, reward, terminated, truncated, info = text.step(f"<answer>{move}</answer>" if chat else f" {move}")
        assert (reward, terminated, truncated) == (pytest.approx(earned), td["terminated"], td["truncated"])
        assert info["fen"] == tokens.fens()[0]
        done = terminated or truncated
    with pytest.raises(llmenv.InputError, match="call reset"):
        text.step("e4")


def play_alone(seed):
    env, rng = llmenv.TextEnv(**OPTIONS), random.Random(seed)
    steps = [env.reset(seed)]
    while not steps[-1][-1]["ending"]:
        steps.append(env.step(f"<answer>{pick(steps[-1][-1]['fen'], rng)}</answer>"))
    return steps


def test_pooled_games_share_steps_and_go_as_they_would_alone(monkeypatch):
    pool, calls = EnvPool(12, **OPTIONS), []
    step = pool.env.step
    monkeypatch.setattr(pool.env, "step", lambda texts: calls.append(texts) or step(texts))

    async def play(seed):
        game, rng = pool.open(), random.Random(seed)
        await asyncio.sleep(seed % 3 / 100)
        steps = [await game.reset(seed)]
        while not steps[-1][-1]["ending"]:
            steps.append(await game.step(f"<answer>{pick(steps[-1][-1]['fen'], rng)}</answer>"))
        game.close()
        return steps

    async def play_all():
        return await asyncio.gather(*map(play, range(12)))

    games = asyncio.run(play_all())
    assert games == list(map(play_alone, range(12)))
    assert len(calls) < sum(map(len, games)) / 3 and len(pool.free) == 12


def test_another_game_is_played_to_its_end():
    env = llmenv.TextEnv("connect4", num_envs=2)
    messages, _ = env.reset(seed=0)
    total = [0, 0]
    for _ in range(21):
        messages, rewards, terminated, _, _ = env.step(
            [f"<answer>{each[-1]['content'][-1]}</answer>" for each in messages]
        )
        total = [a + b for a, b in zip(total, rewards, strict=True)]
    assert all(terminated) and total == env.games.result(env.games.side).tolist()


def test_a_position_in_a_reset_is_refused():
    with pytest.raises(llmenv.InputError, match="no option 'fen'"):
        llmenv.TextEnv().reset(options={"fen": chess.STARTING_FEN})


def test_a_reward_named_penalty_is_refused():
    rewards = {"penalty": lambda turn: 5.0}
    for build in (llmenv.TextEnv, lambda **options: llmenv.make("chess", chats.tokenizer(), **options)):
        with pytest.raises(llmenv.InputError, match="named 'penalty' too"):
            build(rewards=rewards)


def test_a_reset_needs_no_seed():
    messages, infos = llmenv.TextEnv(num_envs=2).reset([None, None])
    assert [info["fen"] for info in infos] == [chess.STARTING_FEN] * 2 and all(messages)
