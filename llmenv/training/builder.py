"""From settings to a `Trainer`. Bad input is refused here, before any work."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torchrl.envs import Transform

from llmenv.catalog import find_game
from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.factory import make
from llmenv.games.game import Game
from llmenv.games.player import BasePlayer
from llmenv.games.starts import Starts
from llmenv.games.styles import Template
from llmenv.players import PlayerLike, open_player
from llmenv.policies.lm.loading import Card, read_card
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.player import ModelPlayer
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.lm.tiny import token_features
from llmenv.policies.lm.weights import frozen_copy
from llmenv.policies.players import RandomPlayer
from llmenv.prompting.renderer import Renderer
from llmenv.training.collection.collectors import Collector, GroupCollector, WindowCollector
from llmenv.training.collection.examples import GameFile, ScoredGames, ScoredPositions, TargetSource
from llmenv.training.collection.graph import GraphRollout
from llmenv.training.collection.opponents import League, Opponents
from llmenv.training.collection.positions import Pools, Purpose, derive
from llmenv.training.collection.rewards import MAX_PUZZLES, EngineReward, PuzzleReward, tensor_terms
from llmenv.training.collection.rollout import Rollout
from llmenv.training.config.settings import EnvConfig, TrainConfig
from llmenv.training.learning import models
from llmenv.training.learning.learner import Learner
from llmenv.training.learning.ppo import PPO
from llmenv.training.learning.warmup import Warmup
from llmenv.training.reporting.validation import Validator
from llmenv.training.trainer import Trainer
from llmenv.training.world import World
from llmenv.transforms.env import TokenEnv
from llmenv.transforms.rewards import Rewards, Term, host_term
from llmenv.transforms.score import add_terms

MakePlayer = Callable[[LanguageModel], ModelPlayer]


@dataclass(frozen=True)
class Extensions:
    """What a caller adds to a recipe in Python."""

    game: Game | None = None
    rewards: Rewards = field(default_factory=dict)
    transforms: Sequence[Transform] = ()
    opponent: PlayerLike | None = None


def build_trainer(
    config: TrainConfig, world: World, extensions: Extensions, cleanup: ExitStack
) -> tuple[Trainer, list[str]]:
    """The trainer, and remarks for the user. Engines and endpoints are closed with `cleanup`."""
    seed = derive(config.seed, world.rank)
    skips = Skips()
    game = find_game(extensions.game or config.game, world.device)
    renderer = _choose_renderer(config, game)
    terms, puzzles = _reward_terms(config, game, extensions.rewards, skips, cleanup)
    pools = Pools(game, config.positions, skips, puzzles)
    pools.release_file(config.evaluation)
    model, tokenizer = models.build_model(config, game, renderer.style)

    def make_player(model: LanguageModel) -> ModelPlayer:
        return ModelPlayer(model, tokenizer, game, renderer.style, legal_only=True)

    def seat(name: PlayerLike) -> BasePlayer:
        return cleanup.enter_context(open_player(name, game, legal_only="://" not in str(name)))

    opponents = _gather_opponents(config, extensions.opponent, model, make_player, seat)
    env = _make_env(config, renderer, tokenizer, model, pools.draw(seed), opponents, terms, extensions.transforms)
    learner = Learner(model, config.optimizer, world, token_features(tokenizer, renderer.style))
    validator = Validator(config.evaluation, make_player(model), seat(config.evaluation.opponent))
    remarks = [f"This model takes the slow path, on which its cache lasts a turn: {model.slow}."] if model.slow else []
    if config.positions.file:
        remarks.append(pools.summary(f"from a uniform sample of at most {MAX_PUZZLES:,} puzzles" if puzzles else None))

    warmup = None
    if config.warmup.steps:
        warmup_seed = derive(seed, Purpose.WARMUP)
        source: TargetSource
        if config.warmup.file:
            source = file = GameFile(
                game.without_claims().to("cpu"), Path(config.warmup.file), pools.config.count, env.format.grows, skips
            )
            remarks.append(file.summary())
        else:
            source = _scored_source(config, pools, partial(make_player, model), seat, warmup_seed)
        warmup = Warmup(learner, source, env.format, config.warmup.batch, warmup_seed)
        if config.warmup.file and file.held_out:
            validator.extra["held_out_loss"] = partial(warmup.loss, file.sample(file.held_out, 256, seed=0))

    card = Card(game.name, renderer.name or (renderer.style if isinstance(renderer.style, Template) else None))
    trainer = Trainer(
        config=config,
        world=world,
        seed=seed,
        pools=pools,
        opponents=opponents,
        collector=_make_collector(config, env, model, opponents, seed),
        learner=learner,
        warmup=warmup,
        ppo=PPO(config.ppo, learner, env.format.reader.lexicon, config.env.legal_only),
        validator=validator,
        writer=models.ModelWriter(model, tokenizer, card),
    )
    return trainer, [*remarks, skips.summary()] if skips.count else remarks


def _choose_renderer(config: TrainConfig, game: Game) -> Renderer:
    """The recipe's format, or else the one that the model was trained in, with any changes to its text."""
    usual: Any = config.model.format or None
    if config.model.name:
        card = read_card(config.model.name)
        usual = card.format if card.game == game.name else None
    return Renderer(game, config.prompt.style(game, usual))


def _reward_terms(
    config: TrainConfig, game: Game, given: Rewards, skips: Skips, cleanup: ExitStack
) -> tuple[dict[str, Term], Starts | None]:
    """The terms beyond those of `make`, and the starts if they are puzzles."""
    reward = config.reward
    terms = tensor_terms(reward)
    starts = None
    if reward.engine:
        engines = cleanup.enter_context(closing(EngineReward(game, reward.engine_player, reward.engines)))
        terms["engine"] = host_term(reward.engine, engines)
    if reward.puzzle:
        puzzles = PuzzleReward(game, Path(config.positions.file), skips)
        terms["puzzle"] = host_term(reward.puzzle, puzzles)
        starts = puzzles.starts
    return add_terms(terms, given, reserved=["variety"]), starts


def _gather_opponents(
    config: TrainConfig,
    given: PlayerLike | None,
    model: LanguageModel,
    make_player: MakePlayer,
    seat: Callable[[PlayerLike], BasePlayer],
) -> Opponents:
    names: Sequence[PlayerLike] = config.env.lineup if given is None else [given]
    league = None
    if "self" in names:
        copies = [make_player(frozen_copy(model)) for _ in range(config.env.league)]
        league = League(model, copies, config.env.freeze_every)
    return Opponents([league if league and name == "self" else seat(name) for name in names], config.env, league)


def _make_env(
    config: TrainConfig,
    renderer: Renderer,
    tokenizer: Any,
    model: LanguageModel,
    starts: Starts,
    opponents: Opponents,
    terms: Rewards,
    transforms: Sequence[Transform],
) -> TokenEnv:
    if not isinstance(transforms, Sequence) or not all(isinstance(each, Transform) for each in transforms):
        raise InputError("transforms must be a list of TorchRL transforms")
    env = make(
        renderer.game,
        tokenizer,
        num_envs=config.ppo.envs,
        format=renderer.style,
        opponent=opponents if opponents.players else None,
        legal_only=config.env.legal_only or config.ppo.legality > 0,
        positions=starts,
        max_context=model.max_context,
        stop_tokens=model.stop_tokens,
        rewards=terms,
        device=renderer.game.device,
        compact=False if config.compile else None,
        **config.env.model_dump(include={"color", "on_illegal", "max_moves"}),
        **config.reward.model_dump(include={"penalty", "result", "material", "legal"}),
    )
    if opponents.league and not (env.games.compact or env.format.grows or env.format.on_host or model.slow):
        opponents.league.stay_on_device(env.games)
    for transform in transforms:
        env.append_transform(transform.clone())  # A transform has one parent, and the caller may train again.
    return env


def _make_collector(
    config: TrainConfig, env: TokenEnv, model: LanguageModel, opponents: Opponents, seed: int
) -> Collector:
    policy = ModelPolicy(model, env, temperature=config.ppo.temperature, legal_only=config.env.legal_only, seed=seed)
    rollout = GraphRollout(env, policy, lambda: opponents.active) if config.compile else Rollout(env, policy)
    if config.ppo.baseline == "group":
        return GroupCollector(rollout, config.ppo.group)
    return WindowCollector(rollout, config.ppo.steps, config.optimizer.tokens_per_pass)


def _scored_source(
    config: TrainConfig,
    pools: Pools,
    make_student: Callable[[], BasePlayer],
    seat: Callable[[PlayerLike], BasePlayer],
    seed: int,
) -> ScoredPositions:
    teacher = seat(config.warmup.teacher) if config.warmup.teacher else None
    source = ScoredPositions(config.warmup, pools, teacher)
    source.label(Starts.of(pools.game))  # A teacher that cannot score moves says so now.
    if not config.warmup.moves:
        return source
    # The model's copies are untrained yet, and other opponents may be slow.
    players = [seat(name) for name in config.env.lineup if name in ("random", "greedy")] or [RandomPlayer()]
    return ScoredGames(config.warmup, pools, teacher, make_student(), Opponents(players, EnvConfig(), None), seed)
