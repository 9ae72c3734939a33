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
from llmenv.common.files.records import sample
from llmenv.common.files.skips import Skips
from llmenv.common.options import parse_options
from llmenv.factory import make
from llmenv.games.game import Game
from llmenv.games.noise import derive
from llmenv.games.player import BasePlayer
from llmenv.games.starts import Starts
from llmenv.games.styles import Style, Template, asking
from llmenv.players import PlayerLike, open_player
from llmenv.policies.lm.loading import Card, read_card
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.player import ModelPlayer
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.lm.served_player import ServerPlayer
from llmenv.policies.lm.token_player import TokenPlayer
from llmenv.policies.lm.tokens import token_features
from llmenv.policies.lm.weights import frozen_copy
from llmenv.policies.players import RandomPlayer
from llmenv.policies.rewards import MAX_PUZZLES, open_terms
from llmenv.policies.server import ServedModel, Server, ServerOptions
from llmenv.prompting.exchange import Encoded, ExchangeEncoder
from llmenv.prompting.renderer import Renderer
from llmenv.training.collection.collectors import Collector, GroupCollector, WindowCollector
from llmenv.training.collection.examples import GameFile, ScoredGames, ScoredPositions, Targets, TargetSource
from llmenv.training.collection.graph import GraphRollout
from llmenv.training.collection.opponents import League, Opponents
from llmenv.training.collection.positions import Pools, Purpose
from llmenv.training.collection.puzzles import measured_puzzles, rated_starts
from llmenv.training.collection.rollout import Rollout
from llmenv.training.collection.served import ServerRollout, ServerWindows
from llmenv.training.collection.text_rows import holds_completions
from llmenv.training.collection.texts import TextFile, Traced
from llmenv.training.config.settings import EnvConfig, TrainConfig
from llmenv.training.generator import Generator
from llmenv.training.learning import models
from llmenv.training.learning.custom import Advantage, PolicyLoss, checked_advantage, checked_loss
from llmenv.training.learning.learner import Learner
from llmenv.training.learning.ppo import PPO
from llmenv.training.learning.review import Reviewer
from llmenv.training.learning.warmup import Warmup
from llmenv.training.reporting.validation import Validator
from llmenv.training.trainer import Trainer
from llmenv.training.world import World
from llmenv.transforms.env import TokenEnv
from llmenv.transforms.options import RewardOptions
from llmenv.transforms.rewards import Rewards, Term
from llmenv.transforms.score import add_terms


@dataclass(frozen=True)
class Extensions:
    """What a caller adds to a recipe in Python."""

    game: Game | None = None
    rewards: Rewards = field(default_factory=dict)
    transforms: Sequence[Transform] = ()
    opponent: PlayerLike | None = None
    advantage: Advantage | None = None
    loss: PolicyLoss | None = None
    template: Callable[[Any], str] | None = None


def build_trainer(
    config: TrainConfig, world: World, extensions: Extensions, cleanup: ExitStack
) -> tuple[Trainer, list[str]]:
    """The trainer, and remarks for the user. Engines and endpoints are closed with `cleanup`."""
    builder = _Builder(config, world, extensions, cleanup)
    return builder.trainer(), builder.remarks


def _format_warnings(game: Game, trained: str | Style | None, style: Style) -> list[str]:
    """A warning if a model was `trained` on other prompts or answers than the run's. Functions cannot be compared."""
    before = game.formats.get(trained) if isinstance(trained, str) else trained
    if before is None or (isinstance(before, Template) and callable(before.text)) or asking(before) == asking(style):
        return []
    old, new = (Renderer(game, each).label for each in (before, style))
    return [f"Warning: the model was trained on other prompts or answers (format {old}) than this run's ({new})."]


class _Builder:
    def __init__(self, config: TrainConfig, world: World, extensions: Extensions, cleanup: ExitStack) -> None:
        self.config, self.world, self.extensions, self.cleanup = config, world, extensions, cleanup
        if extensions.advantage is not None and not config.ppo.in_groups:
            raise InputError("an advantage function compares the episodes of a group: set ppo.baseline=group")
        self.advantage = None if extensions.advantage is None else checked_advantage(extensions.advantage)
        self.loss = None if extensions.loss is None else checked_loss(extensions.loss)
        self.seed = derive(config.seed, world.rank)
        self.skips = Skips()
        self.game = find_game(extensions.game or config.game, world.device)
        card = read_card(config.model.name) if config.model.name else Card(self.game.name, config.model.format or None)
        prompt = config.prompt.model_copy(update={"template": extensions.template or config.prompt.template})
        trained = card.format if card.game == self.game.name else None
        self.style = prompt.style(self.game, trained)
        self.terms, puzzles = self._reward_terms()
        self.pools = self._pools(puzzles)
        self.puzzles = measured_puzzles(self.game.to("cpu"), config, self.skips)
        self.servers = [self._server(url) for url in config.generator.url]
        self.model, self.tokenizer = models.build_model(config, self.game, self.style)
        self.remarks = _format_warnings(self.game, trained, self.style) if config.model.name else []
        context = min([self.model.max_context, *(server.base.context for server in self.servers)])
        if context < self.model.max_context:
            self.model.max_context = context
            self.remarks.append(f"A context holds {context:,} tokens, which is a server's --max-model-len.")
        if self.model.slow and not self.servers:
            self.remarks.append(f"This model takes the slow path, on which its cache lasts a turn: {self.model.slow}.")

    def trainer(self) -> Trainer:
        config = self.config
        opponent = self._seat(config.evaluation.opponent)
        validator = Validator(config.evaluation, self._own_player(), opponent, self.puzzles)
        self.pools.hold_out(validator.measured(), validator.positions)
        for number in range(len(config.positions.stages)):  # A stage without starts says so now.
            self.pools.in_stage(number + 1).draw(self.seed, count=16)
        opponents = self._opponents()
        env = self._env(opponents)
        features = token_features(self.tokenizer, self.game, self.style)
        learner = Learner(self.model, config.optimizer, self.world, features, plays=not self.servers)
        if config.positions.file:
            origin = f"from a uniform sample of at most {MAX_PUZZLES:,} puzzles"
            self.remarks.append(self.pools.summary(origin if config.reward.puzzle or config.positions.rated else None))
        warmup, held_out = self._warmup(learner, env) if config.warmup.steps else (None, [])
        if warmup and (summary := warmup.source.summary()):
            self.remarks.append(summary)
        if warmup and held_out:
            validator.extra["held_out_loss"] = partial(warmup.loss, held_out)
        if self.skips.count:
            self.remarks.append(self.skips.summary())
        name = Renderer(self.game, self.style).name
        card = Card(self.game.name, name or (self.style if isinstance(self.style, Template) else None))
        collector = self._collector(env, opponents)
        ppo = PPO(config.ppo, learner, env.format.reader.lexicon, config.env.legal_only, self.loss)
        if config.ppo.shortlist:
            ppo.restrict(collector.policy.sampling, self._shortlist(warmup, learner, env))
        trainer = Trainer(
            config=config,
            world=self.world,
            seed=self.seed,
            pools=self.pools,
            opponents=opponents,
            collector=collector,
            learner=learner,
            warmup=warmup,
            ppo=ppo,
            advantage=self.advantage,
            validator=validator,
            writer=models.ModelWriter(self.model, self.tokenizer, card),
        )
        if self.servers:
            reviewer = Reviewer(learner, trainer.ppo.sampling, self.servers, config.generator.max_gap)
            trainer.generator = Generator(config.generator, reviewer, trainer.collector, trainer.writer, self.cleanup)
            trainer.generator.start(self.tokenizer)
        return trainer

    def _server(self, url: str) -> Server:
        return self.cleanup.enter_context(closing(Server(*parse_options(url, ServerOptions))))

    def _own_player(self) -> TokenPlayer:
        if not self.servers:
            return self._player(self.model)
        model = ServedModel(self.config.model.name, self.model.max_context, self.model.stop_tokens)
        renderer = Renderer(self.game.to("cpu"), self.style)
        return ServerPlayer(self.servers, model, self.tokenizer, renderer, legal_only=True)

    def _player(self, model: LanguageModel) -> ModelPlayer:
        return ModelPlayer(model, self.tokenizer, self.game, self.style, legal_only=True)

    def _seat(self, name: PlayerLike) -> BasePlayer:
        return self.cleanup.enter_context(open_player(name, self.game, legal_only="://" not in str(name)))

    def _reward_terms(self) -> tuple[dict[str, Term], Starts | None]:
        """The terms beyond those of `make`, and the starts if they are puzzles."""
        reward = self.config.reward
        weights = reward.model_dump(include=set(RewardOptions.model_fields)) | {"format_reward": reward.format}
        file = self.config.positions.file
        terms, starts = open_terms(self.game, RewardOptions.of(weights), file, self.cleanup, self.skips)
        return add_terms(terms, self.extensions.rewards, reserved=["variety"]), starts

    def _pools(self, puzzles: Starts | None) -> Pools:
        config = self.config.positions
        if not config.rated:
            return Pools(self.game, config, self.skips, puzzles)
        # This is the sample that `reward.puzzle` takes, and that has counted the bad records if it is on.
        read = self.game.read_puzzles(Path(config.file), self.skips if puzzles is None else Skips())
        return Pools(self.game, config, self.skips, *rated_starts(self.game, sample(read, MAX_PUZZLES, seed=0)))

    def _opponents(self) -> Opponents:
        env, given = self.config.env, self.extensions.opponent
        names: Sequence[PlayerLike] = env.lineup if given is None else [given]
        league = None
        if "self" in names:
            copies = [self._player(frozen_copy(self.model)) for _ in range(env.league)]
            league = League(self.model, copies, env.freeze_every)
        return Opponents([league if league and name == "self" else self._seat(name) for name in names], env, league)

    def _env(self, opponents: Opponents) -> TokenEnv:
        config, model, transforms = self.config, self.model, self.extensions.transforms
        if not isinstance(transforms, Sequence) or not all(isinstance(each, Transform) for each in transforms):
            raise InputError("transforms must be a list of TorchRL transforms")
        env = make(
            self.game,
            self.tokenizer,
            num_envs=config.ppo.envs,
            format=self.style,
            opponent=opponents if opponents.players else None,
            legal_only=config.env.legal_only or config.ppo.legality > 0,
            positions=self.pools.draw(self.seed),
            max_context=model.max_context,
            stop_tokens=model.stop_tokens,
            rewards=self.terms,
            device=self.game.device,
            compact=False if config.compile else None,
            **config.env.model_dump(include={"color", "on_illegal", "max_moves"}),
            **config.reward.model_dump(include={"penalty", "result", "material", "legal"}),
        )
        if opponents.league and not (env.games.compact or env.format.grows or env.format.on_host or model.slow):
            opponents.league.stay_on_device(env.games)
        for transform in transforms:
            env.append_transform(transform.clone())  # A transform has one parent, and the caller may train again.
        return env

    def _collector(self, env: TokenEnv, opponents: Opponents) -> Collector:
        config, ppo = self.config, self.config.ppo
        rollout: Rollout | ServerRollout
        if self.servers:
            rollout = ServerRollout(env, self.servers, ppo.temperature, self.seed, forks=not self.model.slow)
            # A game of one reply has nothing to go on with, and so loses no time by waiting for its group.
            one_reply = config.env.max_moves == 1 and config.env.on_illegal != "retry"
            rollout.sampler.shares_requests = one_reply and ppo.in_groups and env.built_in
        else:
            legal_only = config.env.legal_only
            policy = ModelPolicy(self.model, env, temperature=ppo.temperature, legal_only=legal_only, seed=self.seed)
            rollout = GraphRollout(env, policy, lambda: opponents.active) if config.compile else Rollout(env, policy)
        rollout.notes_positions = config.env.max_moves > 1 and len(self.pools.measured) > 0
        if ppo.in_groups:
            return GroupCollector(rollout, ppo.group)
        if isinstance(rollout, ServerRollout):
            return ServerWindows(rollout, ppo.steps)
        return WindowCollector(rollout, ppo.steps, config.optimizer.tokens_per_pass)

    def _shortlist(self, warmup: Warmup | None, learner: Learner, env: TokenEnv) -> set[int]:
        """The tokens that PPO samples beside those of moves."""
        reasons = env.format.renderer.reasoning
        if reasons and not warmup and (self.config.warmup.traces or self.config.warmup.file):
            warmup, _ = self._warmup(learner, env)
            self.remarks.append(
                "PPO samples only the words that the warm-up would have taught. For others, set ppo.shortlist=false."
            )
        if reasons and not (warmup and warmup.source.tokens):
            raise InputError(
                "with reasoning, ppo.shortlist takes its words from warmup.traces or from completions in warmup.file: "
                "give one, or set ppo.shortlist=false"
            )
        return warmup.tokens if warmup else set()

    def _warmup(self, learner: Learner, env: TokenEnv) -> tuple[Warmup, Targets | list[Encoded]]:
        """The warm-up, and the examples that are set aside to measure it."""
        config, seed = self.config.warmup, derive(self.seed, Purpose.WARMUP)
        path, encoder = Path(config.file), ExchangeEncoder(env.format.renderer, env.format.vocabulary)
        source: TargetSource
        held_out: Targets | list[Encoded] = []
        if not config.file:
            source = self._scored_source(seed)
        elif holds_completions(path):
            source = TextFile(path, encoder, self.pools, config.batch, self.model.max_context, seed, self.skips)
            held_out = source.held_out
        else:
            game = self.game.without_claims().to("cpu")
            try:
                source = GameFile(game, path, self.pools, env.format.grows, self.skips)
            except InputError as error:
                why = "it was read as games or puzzles, since it has no 'messages', 'prompt' or 'completion'"
                raise InputError(f"{error} ({why})") from None
            held_out = source.sample(source.held_out, 256, seed=0) if source.held_out and not config.traces else []
        if config.traces and not isinstance(source, TextFile):
            source = Traced(source, encoder, config.traces, self._seat(config.teacher) if config.teacher else None)
        return Warmup(learner, source, env.format, config.batch, seed), held_out

    def _scored_source(self, seed: int) -> ScoredPositions:
        config = self.config.warmup
        teacher = self._seat(config.teacher) if config.teacher else None
        source = ScoredPositions(config, self.pools, teacher)
        source.label(Starts.of(self.pools.game))  # A teacher that cannot score moves says so now.
        if not config.moves:
            return source
        # The model's copies are untrained yet, and other opponents may be slow.
        players = [self._seat(name) for name in self.config.env.lineup if name in ("random", "greedy")]
        opponents = Opponents(players or [RandomPlayer()], EnvConfig(), None)
        return ScoredGames(config, self.pools, teacher, self._own_player(), opponents, seed)
