"""Prompts, rewards and whole games for TRL's `GRPOTrainer`."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor

from llmenv.catalog import find_game
from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.common.files.text import FilePath
from llmenv.factory import check_counts, check_rewards, make, move_limit
from llmenv.games.game import Game
from llmenv.games.held_out import is_held_out
from llmenv.games.noise import derive
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.games.styles import Style, Template
from llmenv.integrations.rows import prompt_rows
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.rewards import PuzzleReward, open_terms, puzzle_file
from llmenv.prompting.completion import Completion
from llmenv.prompting.options import refuse_force_answer
from llmenv.prompting.renderer import Renderer, find_style
from llmenv.prompting.turn import Turn
from llmenv.training.collection.positions import Pools
from llmenv.training.config.settings import PositionsConfig
from llmenv.transforms import rewards as built_in
from llmenv.transforms.env import TokenEnv
from llmenv.transforms.options import RewardOptions
from llmenv.transforms.replies import Replies
from llmenv.transforms.rewards import Rewards, Term, judge_moves
from llmenv.transforms.score import add_terms

if TYPE_CHECKING:
    from datasets import Dataset

__all__ = ["dataset", "game_reward", "reward_functions", "rollout_func"]

RewardFunction = Callable[..., list[float]]

_SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "generation_kwargs": {}}
"""The settings of `GRPOConfig` that `rollout_func` cannot follow, with the values that turn them off."""


def dataset(
    size: int = 4096,
    *,
    game: str | Game = "chess",
    format: str | Style | None = None,
    positions: FilePath | None = None,
    plies: tuple[int, int] = (0, 20),
    puzzles: bool = False,
    seed: int = 0,
) -> "Dataset":
    """Prompts for positions at `plies` of random play or of a file's games, without those that runs hold out.

    Beside `prompt` and `fen`, it has the columns that `reward_functions` and `rollout_func` read: `start`, `moves`
    and `format`. The default `format` is the game's first, which is plain text. With `puzzles`, the positions are
    those for which the `puzzle` reward knows the file's solutions.
    """
    try:
        from datasets import Dataset
    except ImportError:
        raise InputError("a data set for TRL needs the datasets package: install llmenv's `trl` extra") from None
    check_counts(size=size)
    rules = find_game(game)
    renderer = Renderer(rules, format)
    count = size + size // 4 + 16
    if puzzles:
        starts = _without_held_out(PuzzleReward(rules, puzzle_file(positions), None).starts, seed)
    elif positions:
        starts = _without_held_out(Starts.from_file(rules, Path(positions), plies=plies, count=count, seed=seed), seed)
    else:
        starts = Pools(rules, PositionsConfig.model_construct(plies=plies, count=count), Skips()).draw(derive(seed, 0))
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
    positions: FilePath | None = None,
    **weights: Any,
) -> list[RewardFunction]:
    """A function `f(completions, **columns)` for each term with a weight, under the term's name.

    They judge one move, as the env would with no opponent. They need the column `fen`, and know the earlier moves
    if `start` and `moves` are there too. The default `format` is the data set's, or else `chat` for completions
    that are messages or hold its markers. `weights` are the fields of `RewardOptions`, and `positions` is the file
    that the `puzzle` reward takes its solutions from.
    """
    check_rewards(penalty=penalty, result=result, material=material, legal=legal)
    refuse_force_answer(format)
    rules = find_game(game)
    basic = {"legal": legal, "result": result, "material": material}
    terms = {name: Term(weight, getattr(built_in, name)) for name, weight in basic.items() if weight}
    further, check_starts = _open_terms(rules, RewardOptions.of(weights), positions)
    terms = add_terms(terms | further, rewards or {})

    @lru_cache(maxsize=1)  # The trainer calls each function with the same batch.
    def judge(
        texts: tuple[str, ...], sizes: tuple[int, ...], records: tuple[Record, ...], style: Style
    ) -> dict[str, list[float]]:
        numbers = {record: number for number, record in enumerate(dict.fromkeys(records))}
        starts = Starts.of(rules, list(numbers)).take(torch.tensor([numbers[record] for record in records]))
        check_starts(starts)
        turn = Turn(Renderer(rules, style), 0)
        given = {row: Completion(text, completion_tokens=sizes[row] if sizes else 0) for row, text in enumerate(texts)}
        replies = turn.read(starts, given)
        moves = torch.tensor([reply.move for reply in replies.values()])
        values = judge_moves(terms, starts, moves, Replies.from_texts(turn, replies, len(texts), bool(sizes)))
        values["penalty"] = 0.0 - penalty * ~moves.bool()
        return {name: each.tolist() for name, each in values.items()}

    def function(name: str) -> RewardFunction:
        def reward(completions: Sequence[Any], **columns: Any) -> list[float]:
            texts = tuple(each if isinstance(each, str) else each[-1].get("content") or "" for each in completions)
            if not texts:
                return []
            style = find_style(rules, format or _named_style(rules, columns, completions))
            sizes = tuple(map(len, columns.get("completion_ids", ())))
            return list(judge(texts, sizes, _records(rules, columns), style)[name])

        reward.__name__ = name
        return reward

    return [function(name) for name in ([*terms, "penalty"] if penalty else terms)]


def rollout_func(data: "Dataset", *, game: str | Game = "chess", **options: Any) -> Callable[[list[Any], Any], Any]:
    """Plays a whole game from each prompt of `data`, with the trainer's own model. Pair it with `game_reward`.

    The options are those of `make`. An illegal move forfeits, since TRL scores one sequence a game and nothing in
    it can be taken back. For the same reason the format must only ever grow, as `pgn` does.

    It follows the trainer's `temperature`, `max_completion_length`, `chat_template_kwargs` and precision, and raises
    `InputError` for other sampling settings, for tools, and for sharded weights.
    """
    rules = find_game(game)
    columns = data.to_dict()
    style = find_style(rules, options.pop("format", None) or _named_style(rules, columns, []))
    records = dict(zip(map(json.dumps, columns["prompt"]), _records(rules, columns), strict=True))
    if options.setdefault("on_illegal", "forfeit") != "forfeit":
        raise InputError("in TRL, on_illegal must be forfeit: a sequence cannot take an attempt back")
    if options.get("legal_only"):
        raise InputError("in TRL, legal_only must be off: the trainer scores each token against the whole vocabulary")
    weights = RewardOptions.of({name: options.pop(name) for name in RewardOptions.model_fields if name in options})
    terms, check_starts = _open_terms(rules, weights, options.pop("positions", None))
    if terms:
        options["rewards"] = add_terms(terms, options.get("rewards") or {})
    max_moves = options["max_moves"] = move_limit(options.get("max_moves"), weights)
    calls = 0

    def play(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        nonlocal calls
        calls += 1
        _check_trainer(trainer)
        if any(json.dumps(prompt) not in records for prompt in prompts):
            raise InputError("a prompt is not in the data set of rollout_func: give it the evaluation rows too")
        chosen = style
        if isinstance(style, Template) and style.chat and trainer.args.chat_template_kwargs:
            chosen = replace(style, chat_options={**style.chat_options, **trainer.args.chat_template_kwargs})
        lm, tokenizer = trainer.accelerator.unwrap_model(trainer.model), trainer.processing_class
        seed = derive(trainer.args.seed, trainer.accelerator.process_index, trainer.state.global_step, calls)
        with ExitStack() as cleanup:
            cleanup.callback(lm.train, lm.training)
            base = lm.get_base_model() if hasattr(lm, "get_base_model") else lm
            model = LanguageModel(base, bf16=_uses_bf16(trainer.accelerator))
            starts = Starts.of(rules, [records[json.dumps(prompt)] for prompt in prompts])
            check_starts(starts)
            # The last token of the context is for the EOS that marks a finished game.
            sizes = {"num_envs": len(prompts), "max_context": model.max_context - 1, "stop_tokens": model.stop_tokens}
            rest: dict[str, Any] = sizes | options
            env = make(rules, tokenizer, format=chosen, positions=starts, seed=seed, device=model.device, **rest)
            env.games.in_order = True
            policy = ModelPolicy(model, env, temperature=trainer.args.temperature, legal_only=False, seed=seed)
            return _play_out(env, policy, max_moves, trainer.args.max_completion_length, tokenizer.eos_token_id)

    return play


def game_reward(game_reward: Sequence[float], **_: Any) -> list[float]:
    """The sum of the rewards of each game that `rollout_func` played."""
    return list(game_reward)


def _open_terms(
    game: Game, weights: RewardOptions, positions: FilePath | None
) -> tuple[dict[str, Term], Callable[[Starts], None]]:
    """The terms, whose engines last as long as they do, and a check that they can judge a batch's positions."""
    if positions is not None and not weights.puzzle:
        raise InputError("here positions only serves the puzzle reward: the data set says where games start")
    terms, puzzles = open_terms(game, weights, positions, ExitStack())
    known = set() if puzzles is None else set(game.describe(puzzles.state))

    def check(starts: Starts) -> None:
        if known and (unknown := set(game.describe(starts.state)) - known):
            raise InputError(
                f"the puzzle reward has no solution for {min(unknown)}: "
                f"make the data set with dataset(positions={str(positions)!r}, puzzles=True)"
            )

    return terms, check


def _check_trainer(trainer: Any) -> None:
    for name, off in _SAMPLING.items():
        if (value := getattr(trainer.args, name)) not in (None, off):
            raise InputError(f"rollout_func samples by temperature alone: remove {name}={value!r} from GRPOConfig")
    if trainer.tools:
        raise InputError("rollout_func plays games, and calls no tools: remove them from the trainer")
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    sharded = any(isinstance(weight, DTensor) for weight in trainer.model.parameters())
    if sharded or trainer.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3):
        raise InputError("rollout_func needs whole weights in each process: use DDP, not FSDP, ZeRO-3 or tensor shards")


def _uses_bf16(accelerator: Any) -> bool:
    """Whether the trainer's passes autocast to bfloat16. Its `args.bf16` misses what the launcher has set."""
    device = accelerator.device.type
    with accelerator.autocast():
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if dtype not in (None, torch.bfloat16) or accelerator.mixed_precision == "fp8":
        raise InputError(f"rollout_func cannot sample in {accelerator.mixed_precision}: train in bf16 or fp32")
    return dtype is not None


@torch.no_grad()
def _play_out(env: TokenEnv, policy: ModelPolicy, max_moves: int, max_tokens: int | None, eos: int) -> dict[str, Any]:
    """Each game as one sequence. TRL takes one that does not end in `eos` as clipped, so only those lack it."""
    td = env.reset()
    edits = Edits.read(td)
    prompts = [tokens for _, tokens in edits.by_row().values()]
    # For each token of a game: its id, its log-probability, and whether the model sampled it.
    games: list[list[tuple[int, float, int]]] = [[] for _ in prompts]
    total = torch.zeros(len(prompts), device=env.device)
    made = torch.zeros_like(total)
    while active := env.games.live.nonzero().flatten().tolist():
        td = env.step(policy.act(td, edits))
        sampled = list(zip(td["action"].tolist(), td["action_log_prob"].tolist(), strict=True))
        total += td["next", "reward"][:, 0]
        made += td["next", "moved"][:, 0]
        td = env.step_mdp(td)
        edits = Edits.read(td)
        following = edits.by_row()
        for row in active:
            (token, log_prob), (keep, tokens) = sampled[row], following.get(row, (0, []))
            again = (prompts[row] + [step[0] for step in games[row]])[keep:] if tokens else []
            repeated, tokens = tokens[: len(again)], tokens[len(again) :]
            if repeated != again:
                raise InputError("this format rewrites its context, but TRL needs one that only grows, such as pgn")
            # A token that only ended a move gives way to the env's own, unless the game ends with it.
            kept = tokens[0] == token if tokens else not repeated
            games[row] += ([(token, log_prob, 1)] if kept else []) + [(each, 0.0, 0) for each in tokens[kept:]]
        if max_tokens is not None:
            full = torch.tensor([len(game) >= max_tokens for game in games], device=env.device)
            env.games.cut = env.games.cut | (full & env.games.live)
    games = [game[:max_tokens] for game in games]
    for game, finished in zip(games, (env.games.terminated | (made >= max_moves)).tolist(), strict=True):
        if not game or (finished and game[-1][0] != eos):
            game.append((eos, 0.0, 0))
    ids, log_probs, masks = ([[step[part] for step in game] for game in games] for part in range(3))
    rewards = {"game_reward": total.tolist(), "pgn": env.pgns()}
    return {"prompt_ids": prompts, "completion_ids": ids, "logprobs": log_probs, "env_mask": masks, **rewards}


def _without_held_out(starts: Starts, seed: int) -> Starts:
    """The starts that may be trained on, shuffled."""
    rows = (~is_held_out(starts)).nonzero().flatten()
    if not len(rows):
        raise InputError("every position of the file is one of those that are held out from training: add more")
    return starts.take(rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(derive(seed, 0)))])


def _records(game: Game, columns: dict[str, Any]) -> tuple[Record, ...]:
    if columns.keys() >= {"start", "moves"}:
        pairs = list(zip(columns["start"], columns["moves"], strict=True))
        records = {(start, moves): Record(start or None, tuple(moves.split())) for start, moves in set(pairs)}
        return tuple(map(records.__getitem__, pairs))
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
