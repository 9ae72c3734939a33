"""Everything that a run works with, built from its settings. Bad input is refused here, before any work."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from llmenv.catalog import find_game
from llmenv.factory import make
from llmenv.games.errors import InputError
from llmenv.games.files.skips import Skips
from llmenv.games.game import Game
from llmenv.games.games import Player
from llmenv.games.styles import Style, Template
from llmenv.players import find_player
from llmenv.policies.lm.loading import Card, read_card
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.player import ModelPlayer
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.prompts import restyle
from llmenv.training import models
from llmenv.training.cluster import Cluster
from llmenv.training.learner import Learner
from llmenv.training.measure import Examiner
from llmenv.training.positions import Pools, derive
from llmenv.training.ppo import Reference, Update
from llmenv.training.rewards import CheckReward, EngineJudge, Judge, PuzzleJudge, RewardFunction, function_judge
from llmenv.training.rollout import Rollouts
from llmenv.training.settings import Settings
from llmenv.training.warmup import Teacher
from llmenv.transforms.env import TokenEnv
from llmenv.transforms.formats import find_style
from llmenv.transforms.turns import TurnReward


class Parts:
    def __init__(
        self, settings: Settings, cluster: Cluster, game: Game | None, reward: RewardFunction | None, cleanup: ExitStack
    ) -> None:
        self.settings, self.seed, self.skips = settings, derive(settings.seed, cluster.rank), Skips()
        self.game = find_game(game or settings.game, cluster.device)
        self.style = self._choose_style()
        self.judges: list[Judge] = [] if reward is None else [function_judge(reward)]
        self.pools = self._open_pools(cleanup)
        self.model, self.tokenizer = models.build_model(settings, self.game, self.style)
        self.frozen: dict[str, LanguageModel] = {}
        """Earlier copies of the model: the KL `reference`, and the `opponent` in self-play."""
        self.opponent = self._find_opponent(cleanup)
        self.env = env = self._make_env()
        ppo, legal_only = settings.ppo, settings.env.legal_only
        self.policy = ModelPolicy(self.model, env, temperature=ppo.temperature, legal_only=legal_only, seed=self.seed)
        self.rollouts = Rollouts(env, self.policy)
        reference = self._make_reference()
        self.learner = Learner(self.model, settings.optimizer, cluster)
        self.update = Update(ppo, self.learner, env.format.reader.lexicon, legal_only, reference)
        self.examiner = Examiner(settings.evaluation, self.game, self.tokenizer, self.style)
        self.teacher = None
        if settings.warmup.steps:
            self.teacher = Teacher(settings.warmup, self.learner, self.pools, self.tokenizer, self.style, self.skips)

    @property
    def card(self) -> Card:
        name = next((name for name, style in self.game.formats.items() if style == self.style), None)
        return Card(self.game.name, name or (self.style if isinstance(self.style, Template) else None))

    def freeze(self, name: str) -> None:
        """Bring one of the frozen copies up to date, if the run has it."""
        if name in self.frozen:
            models.copy_weights(models.trained_weights(self.model), self.frozen[name])

    def snapshot(self) -> dict[str, Any]:
        frozen = {name: models.trained_weights(copy) for name, copy in self.frozen.items()}
        return {"learner": self.learner.snapshot(), "frozen": frozen, "rollouts": self.rollouts.snapshot()}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.learner.restore(snapshot["learner"])
        self.rollouts.restore(snapshot["rollouts"])
        for name, copy in self.frozen.items():
            models.copy_weights(snapshot["frozen"][name], copy)

    def _choose_style(self) -> Style:
        """The recipe's format, or else the one that the model was trained in, with any changes to its text."""
        prompt, name = self.settings.prompt, self.settings.model.name
        card = read_card(name) if name else Card()
        usual = (card.format if card.game == self.game.name else None) if name else self.settings.model.format or None
        style = find_style(self.game, prompt.format or usual)
        changes = (prompt.text or None, prompt.answer or None, prompt.reasoning or None, prompt.legal_moves)
        return restyle(self.game, style, *changes)

    def _open_pools(self, cleanup: ExitStack) -> Pools:
        reward, positions, given = self.settings.reward, self.settings.positions, None
        if (reward.engine or reward.puzzle) and self.game.name != "chess":
            raise InputError(f"reward.engine and reward.puzzle are for chess, not {self.game.name}")
        if reward.engine:
            engines = EngineJudge(reward.engine_player, reward.engines, reward.engine)
            cleanup.callback(engines.close)
            self.judges.append(engines)
        if reward.puzzle:
            puzzles = PuzzleJudge(self.game, positions.file, reward.puzzle, self.skips)
            self.judges.append(puzzles)
            given = puzzles.starts
        return Pools(self.game, positions, self.skips, given)

    def _find_opponent(self, cleanup: ExitStack) -> Player | None:
        name = self.settings.env.opponent
        if name == "self":
            self.frozen["opponent"] = models.frozen_copy(self.model)
            return ModelPlayer(self.frozen["opponent"], self.tokenizer, self.game, self.style, legal_only=True)
        opponent = None if name == "none" else find_player(name, self.game, legal_only="://" not in name)
        cleanup.callback(getattr(opponent, "close", lambda: None))
        return opponent

    def _make_env(self) -> TokenEnv:
        settings, reward = self.settings, self.settings.reward
        env = make(
            self.game,
            self.tokenizer,
            num_envs=settings.ppo.envs,
            format=self.style,
            opponent=self.opponent,
            legal_only=settings.env.legal_only or settings.ppo.legality > 0,
            positions=self.pools.draw(self.seed),
            max_context=self.model.max_context,
            scorers=[CheckReward(reward.check)] if reward.check else [],
            device=self.game.device,
            compile=settings.compile,
            **settings.env.model_dump(include={"color", "on_illegal", "max_moves"}),
            **reward.model_dump(include={"penalty", "result", "material", "legal"}),
        )
        for judge in self.judges:
            env.append_transform(TurnReward(env.games, judge))
        if settings.compile:
            env.compile_step()  # Again, now that the stack is whole.
        return env

    def _make_reference(self) -> Reference | None:
        if not self.settings.ppo.kl:
            return None
        if self.settings.model.lora:
            return partial(models.without_lora, self.model)
        self.frozen["reference"] = models.frozen_copy(self.model)
        return lambda: nullcontext(self.frozen["reference"])
