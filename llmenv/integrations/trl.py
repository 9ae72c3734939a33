"""Prompts, rewards and whole games for TRL's `GRPOTrainer`."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from llmenv.catalog import find_game
from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.common.files.text import FilePath
from llmenv.factory import check_counts, check_rewards, make
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.games.styles import Style, Template
from llmenv.integrations.rows import prompt_rows
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.training.collection.positions import Pools, derive
from llmenv.training.config.settings import PositionsConfig
from llmenv.transforms import rewards as built_in
from llmenv.transforms.env import TokenEnv
from llmenv.transforms.formats import find_renderer, find_style
from llmenv.transforms.rewards import Rewards, Term, judge_moves
from llmenv.transforms.score import add_terms

if TYPE_CHECKING:
    from datasets import Dataset

__all__ = ["dataset", "game_reward", "reward_functions", "rollout_func"]

RewardFunction = Callable[..., list[float]]


def dataset(
    size: int = 4096,
    *,
    game: str | Game = "chess",
    format: str | Style | None = None,
    positions: FilePath | None = None,
    plies: tuple[int, int] = (0, 20),
    seed: int = 0,
) -> "Dataset":
    """Prompts for positions at `plies` of random play or of a file's games, without those that runs hold out.

    Beside `prompt` and `fen`, it has the columns that `reward_functions` and `rollout_func` read: `start`, `moves`
    and `format`. The default `format` is the game's first, which is plain text.
    """
    try:
        from datasets import Dataset
    except ImportError:
        raise InputError("a data set for TRL needs the datasets package: install llmenv's `trl` extra") from None
    check_counts(size=size)
    rules = find_game(game)
    renderer = find_renderer(rules, format)
    config = PositionsConfig.model_construct(file=str(positions or ""), plies=plies, count=size + size // 4 + 16)
    pools = Pools(rules, config, Skips())
    starts = pools.draw(derive(seed, 0))
    starts = starts.take(torch.arange(size) % len(starts))
    name = renderer.name or (json.dumps(renderer.style.to_dict()) if isinstance(renderer.style, Template) else "")
    rows = zip(prompt_rows(renderer, starts), starts.records(), strict=True)
    return Dataset.from_list(
        [row | {"start": record.start or "", "moves": " ".join(record.moves), "format": name} for row, record in rows]
    )


def reward_functions(
    *,
    game: str | Game = "chess",
    format: str | Style | None = None,
    legal: float = 1.0,
    penalty: float = 1.0,
    result: float = 1.0,
    material: float = 0.0,
    rewards: Rewards | None = None,
) -> list[RewardFunction]:
    """A function `f(completions, **columns)` for each term with a weight, under the term's name.

    They judge one move, as the env would with no opponent. They need the column `fen`, and know the earlier moves
    if `start` and `moves` are there too. The default `format` is the data set's, or else `chat` for completions
    that are messages or hold its markers.
    """
    check_rewards(penalty=penalty, result=result, material=material, legal=legal)
    rules = find_game(game)
    weights = {"legal": legal, "result": result, "material": material}
    terms = {name: Term(weight, getattr(built_in, name)) for name, weight in weights.items() if weight}
    terms = add_terms(terms, rewards or {})

    @lru_cache(maxsize=1)  # The trainer calls each function with the same batch.
    def judge(texts: tuple[str, ...], records: tuple[Record, ...], style: Style) -> dict[str, list[float]]:
        numbers = {record: number for number, record in enumerate(dict.fromkeys(records))}
        starts = Starts.of(rules, list(numbers)).take(torch.tensor([numbers[record] for record in records]))
        moves = find_renderer(rules, style).judge(starts.state, texts)
        played = moves != NO_MOVE
        earned = judge_moves(terms, starts.where(played), moves[played]) if played.any() else {}
        zeros = torch.zeros(len(texts))
        values = {name: zeros.masked_scatter(played, earned.get(name, zeros)) for name in terms}
        return {name: each.tolist() for name, each in values.items()} | {"penalty": (0.0 - penalty * ~played).tolist()}

    def function(name: str) -> RewardFunction:
        def reward(completions: Sequence[Any], **columns: Any) -> list[float]:
            texts = tuple(each if isinstance(each, str) else each[-1].get("content") or "" for each in completions)
            if not texts:
                return []
            style = find_style(rules, format or _named_style(rules, columns, completions))
            return list(judge(texts, _records(rules, columns), style)[name])

        reward.__name__ = name
        return reward

    return [function(name) for name in [*terms, *["penalty"] * bool(penalty)]]


def rollout_func(data: "Dataset", *, game: str | Game = "chess", **options: Any) -> Callable[[list[Any], Any], Any]:
    """Plays a whole game from each prompt of `data`, with the trainer's own model. Pair it with `game_reward`.

    The options are those of `make`. An illegal move forfeits, since TRL scores one sequence a game and nothing in
    it can be taken back. For the same reason the format must only ever grow, as `pgn` does.
    """
    rules = find_game(game)
    columns = data.to_dict()
    style = options.pop("format", None) or _named_style(rules, columns, [])
    records = dict(zip(map(json.dumps, columns["prompt"]), _records(rules, columns), strict=True))
    if options.setdefault("on_illegal", "forfeit") != "forfeit":
        raise InputError("in TRL, on_illegal must be forfeit: a sequence cannot take an attempt back")
    calls = 0

    def play(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        nonlocal calls
        calls += 1
        lm = trainer.accelerator.unwrap_model(trainer.model)
        seed = derive(trainer.args.seed, trainer.accelerator.process_index, trainer.state.global_step, calls)
        with ExitStack() as cleanup:
            cleanup.callback(lm.train, lm.training)
            model = LanguageModel(lm.get_base_model() if hasattr(lm, "get_base_model") else lm, bf16=trainer.args.bf16)
            starts = Starts.of(rules, [records[json.dumps(prompt)] for prompt in prompts])
            sizes: dict[str, Any] = {
                "num_envs": len(prompts),
                "max_context": model.max_context,
                "stop_tokens": model.stop_tokens,
            }
            env = make(
                rules,
                trainer.processing_class,
                format=style,
                positions=starts,
                seed=seed,
                device=model.device,
                **sizes | options,
            )
            env.games.in_order = True
            policy = ModelPolicy(model, env, temperature=trainer.args.temperature, legal_only=False, seed=seed)
            return _play_out(env, policy)

    return play


def game_reward(game_reward: Sequence[float], **_: Any) -> list[float]:
    """The sum of the rewards of each game that `rollout_func` played."""
    return list(game_reward)


@torch.no_grad()
def _play_out(env: TokenEnv, policy: ModelPolicy) -> dict[str, Any]:
    td = env.reset()
    edits = Edits.read(td)
    prompts = [tokens for _, tokens in edits.lists()]
    # For each token of a game: its id, its log-probability, and whether the model sampled it.
    games: list[list[tuple[int, float, int]]] = [[] for _ in prompts]
    total = torch.zeros(len(prompts), device=env.device)
    while (active := edits.count.nonzero()[0].tolist()) != []:
        td = env.step(policy.act(td, edits))
        sampled = list(zip(td["action"].tolist(), td["action_log_prob"].tolist(), strict=True))
        total += td["next", "reward"][:, 0]
        td = env.step_mdp(td)
        edits = Edits.read(td)
        following = edits.lists()
        for row in active:
            (token, log_prob), (keep, tokens) = sampled[row], following[row]
            again = (prompts[row] + [step[0] for step in games[row]])[keep:] if tokens else []
            repeated, tokens = tokens[: len(again)], tokens[len(again) :]
            if repeated != again:
                raise InputError("this format rewrites its context, but TRL needs one that only grows, such as pgn")
            # A token that only ended a move gives way to the env's own, unless the game ends with it.
            kept = tokens[0] == token if tokens else not repeated
            games[row] += [(token, log_prob, 1)] * kept + [(each, 0.0, 0) for each in tokens[kept:]]
    ids, log_probs, masks = ([[step[part] for step in game] for game in games] for part in range(3))
    rewards = {"game_reward": total.tolist(), "pgn": env.pgns()}
    return {"prompt_ids": prompts, "completion_ids": ids, "logprobs": log_probs, "env_mask": masks, **rewards}


def _records(game: Game, columns: dict[str, Any]) -> tuple[Record, ...]:
    if columns.keys() >= {"start", "moves"}:
        pairs = zip(columns["start"], columns["moves"], strict=True)
        return tuple(Record(start or None, tuple(moves.split())) for start, moves in pairs)
    if game.position_name not in columns:
        raise InputError(f"the data set needs a column {game.position_name!r}, with each prompt's position")
    return tuple(map(Record, columns[game.position_name]))


def _named_style(game: Game, columns: dict[str, Any], completions: Sequence[Any]) -> str | Style | None:
    if len(names := set(columns.get("format", ())) - {""}) > 1:
        raise InputError("the data set mixes formats: make reward functions for each")
    if names:
        name = names.pop()
        return Template.from_dict(json.loads(name)) if name.startswith("{") else name
    chat = game.formats.get("chat")
    marked = isinstance(chat, Template) and any(not isinstance(c, str) or chat.opener in c for c in completions)
    return chat if marked else None
