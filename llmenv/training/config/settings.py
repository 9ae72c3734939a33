"""Every setting of a training run. A recipe is these, as TOML; docs/recipes.md explains each."""

import re
from bisect import bisect
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from llmenv.common.errors import InputError
from llmenv.common.limits import MAX_GAMES, MAX_MOVES, MAX_ROWS
from llmenv.common.options import ENDGAMES, Options, refuse_secrets
from llmenv.prompting.options import PromptOptions

FORMAT_VERSION = 2


def _ordered(plies: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= plies[0] <= plies[1]:
        raise ValueError("expected [low, high] with 0 <= low <= high")
    return plies


Count = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=1, le=MAX_ROWS)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Plies = Annotated[tuple[int, int], AfterValidator(_ordered)]
Schedule = Literal["constant", "linear", "cosine"]


class Config(Options):
    @field_validator("opponent", "opponents", "teacher", "engine_player", mode="before", check_fields=False)
    @classmethod
    def _hold_no_secret(cls, players: Any) -> Any:
        """A run stores every player's text, even that of one it never opens."""
        for player in players if isinstance(players, list | tuple) else [players]:
            refuse_secrets(str(player))
        return players


class ModelConfig(Config):
    name: str = ""  # Empty for the built-in model, which the next six describe.
    format: str = ""
    layers: Count = 4
    width: Count = 96
    heads: Count = 6
    expansion: Count = 4
    context: Size = 256
    lora: Whole = 0
    add_tokens: bool | tuple[Annotated[str, Field(min_length=1)], ...] = False
    clip_attention: bool = False
    train_embeddings: bool = True
    gradient_checkpointing: bool = False


class PromptConfig(PromptOptions, validate_by_alias=True, serialize_by_alias=True):
    """The prompt's options, held to values that a run can store."""

    format: str | None = None
    template: str | None = Field(default=None, alias="text")
    chat_options: dict[str, bool | int | float | str] | None = None

    @field_validator("format", "template", "answer")
    @classmethod
    def _empty_is_unset(cls, value: str | None) -> str | None:
        return value or None


class Stage(Config):
    """A part of PPO, with its changes to the positions."""

    weight: Positive = 1.0
    plies: Plies | None = None
    rating: Plies | None = None
    random_share: Share | None = None
    random_plies: Plies | None = None
    greedy_share: Share | None = None
    winning_share: Share | None = None
    endgame_share: Share | None = None
    mate_share: Share | None = None


class PositionsConfig(Config):
    file: str = ""
    plies: Plies = (0, 0)
    rating: Plies | None = None
    random_share: Share = 0.0
    random_plies: Plies = (0, 0)
    greedy_share: Share = 0.0
    winning_share: Share = 0.0
    endgame_share: Share = 0.0
    mate_share: Share = 0.0
    count: Size = 4096
    refresh: Count = 50
    stages: Annotated[tuple[Stage, ...], Field(max_length=100)] = ()

    def in_stage(self, number: int) -> Self:
        """The settings in a stage, counted from 1. Stage 0 has no changes."""
        changes = self.stages[number - 1].model_dump(exclude={"weight"}, exclude_none=True) if number else {}
        return self.model_copy(update=changes)

    def stage_at(self, share: float) -> int:
        """The stage when this `share` of PPO is done, or 0 if there are none."""
        *starts, total = accumulate((stage.weight for stage in self.stages), initial=0.0)
        return bisect(starts, share * total * (1 + 1e-9))

    @property
    def rated(self) -> bool:
        return self.rating is not None or any(stage.rating for stage in self.stages)


class EnvConfig(Config):
    opponent: str = "random"
    opponents: tuple[str, ...] = ()
    weights: tuple[Positive, ...] = ()
    promote_at: Share = 0.0
    league: Annotated[int, Field(ge=1, le=64)] = 1
    color: str = "mover"
    on_illegal: Literal["retry", "forfeit", "random"] = "forfeit"
    max_moves: Annotated[int, Field(ge=1, le=MAX_MOVES)] = 1
    legal_only: bool = False
    freeze_every: Count = 50

    @property
    def lineup(self) -> tuple[str, ...]:
        """The opponents' names."""
        return self.opponents or (() if self.opponent == "none" else (self.opponent,))


class RewardConfig(Config):
    legal: float = 0.0
    penalty: float = 1.0
    result: float = 1.0
    material: float = 0.0
    check: float = 0.0
    variety: Weight = 0.0
    shaping: float = 0.0
    search: float = 0.0
    puzzle: float = 0.0
    format: float = 0.0
    length: float = 0.0
    engine: float = 0.0
    engine_player: str = "uci:stockfish,depth=6"
    engines: Count = 2


class WarmupConfig(Config):
    steps: Whole = 0
    share: Share = 0.6
    file: str = ""
    batch: Size = 32
    lr: Positive = 1e-4
    schedule: Schedule = "linear"
    greed: Weight = 0.0
    teacher: str = ""
    traces: Literal["", "short", "long"] = ""
    temperature: Positive = 0.5
    moves: Whole = 0
    own_share: Share = 0.0
    pace: Weight = 0.0


class PPOConfig(Config):
    baseline: Literal["group", "leave_one_out", "value"] = "group"
    normalise: Literal["batch", "group", "none"] = "batch"
    dynamic_sampling: bool = False
    max_rounds: Annotated[int, Field(ge=1, le=100)] = 4
    envs: Size = 256
    group: Annotated[int, Field(ge=2)] = 8
    steps: Size = 32
    temperature: Positive = 1.0
    gamma: Share = 1.0
    lam: Share = 0.95
    epochs: Count = 1
    minibatches: Count = 1
    lr: Positive = 1e-5
    schedule: Schedule = "constant"
    clip: Positive = 0.2
    clip_high: Positive | None = None
    mean: Literal["token", "sequence"] = "token"
    value: Weight = 0.5
    entropy: Weight = 0.0
    legality: Weight = 0.0
    kl: Weight = 0.0
    output_rate: Weight = 1.0
    shortlist: bool = False
    importance_cap: Weight = 2.0
    target_kl: Weight = 0.0
    pace: Weight = 0.0

    @property
    def in_groups(self) -> bool:
        return self.baseline != "value"


class OptimizerConfig(Config):
    name: Literal["adamw", "muon"] = "adamw"
    weight_decay: Weight = 0.0
    max_grad_norm: Positive = 1.0
    tokens_per_pass: Count = 4096
    whole_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    fsdp: bool = False


class GeneratorConfig(Config):
    url: tuple[str, ...] = ()
    lag: Annotated[int, Field(ge=0, le=1)] = 0
    max_gap: Positive = 0.1
    wait: Weight = 600.0
    folder: str = ""
    server_folder: str = ""

    @field_validator("url", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        urls = re.split(r",\s*(?=https?://)", given) if isinstance(given, str) and given else given or ()
        for url in map(str, urls if isinstance(urls, list | tuple) else ()):
            refuse_secrets(url)
            if not url.startswith(("http://", "https://")):
                raise InputError("a server's URL starts with http:// or https://")
        return urls


class EvaluationConfig(Config):
    positions: Size = 512
    plies: Plies = (0, 80)
    samples: Size = 8
    games: Annotated[int, Field(ge=0, le=MAX_GAMES)] = 64
    opponent: str = "random"
    endgames: bool = False
    puzzles: str = ""
    moves: Annotated[int, Field(ge=1, le=MAX_MOVES)] = 40
    every: Whole = 0
    best: Literal["legal_rate", "material_lead", "wins", "score", "puzzle_rate"] = "legal_rate"

    @property
    def puzzle_file(self) -> str:
        return "" if self.puzzles == ENDGAMES else self.puzzles


class TrainConfig(Config):
    format_version: Count = FORMAT_VERSION
    game: str = "chess"
    seed: int = 0
    device: str = "cpu"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool = False
    minutes: Weight | None = None
    iterations: Whole | None = None
    checkpoint_every: Whole = 200
    snapshot_every: Whole = 0
    completions: Annotated[int, Field(ge=0, le=1024)] = 8
    logger: Literal["tensorboard", "csv", "wandb", "mlflow", "trackio", "none"] = "tensorboard"
    model: ModelConfig = ModelConfig()
    prompt: PromptConfig = PromptConfig()
    positions: PositionsConfig = PositionsConfig()
    env: EnvConfig = EnvConfig()
    reward: RewardConfig = RewardConfig()
    warmup: WarmupConfig = WarmupConfig()
    ppo: PPOConfig = PPOConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    generator: GeneratorConfig = GeneratorConfig()
    evaluation: EvaluationConfig = EvaluationConfig()

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        ppo, env, model, positions = self.ppo, self.env, self.model, self.positions
        groups, best, puzzles = ppo.in_groups, self.evaluation.best, self.evaluation.puzzles
        conflicts = {
            "give minutes or iterations, but not both": (self.minutes is None) == (self.iterations is None),
            f"ppo.envs ({ppo.envs}) must be a multiple of ppo.group ({ppo.group})": groups and ppo.envs % ppo.group,
            "env.color=alternate would split groups: use random": groups and env.color == "alternate",
            "ppo.dynamic_sampling needs groups: set ppo.baseline=group": ppo.dynamic_sampling and not groups,
            "ppo.normalise=group needs groups: set ppo.baseline=group": ppo.normalise == "group" and not groups,
            "evaluation.best=puzzle_rate needs evaluation.puzzles": best == "puzzle_rate" and not puzzles,
            "env.opponent=none needs env.max_moves=1": not env.lineup and env.max_moves > 1,
            "env.weights needs one number for each of env.opponents": len(env.weights) not in (0, len(env.opponents)),
            "env.opponents cannot hold none": "none" in env.opponents,
            "model.width must be a multiple of model.heads": not model.name and model.width % model.heads,
            "model.lora needs a pretrained model.name": model.lora and not model.name,
            "model.add_tokens needs a pretrained model.name": model.add_tokens and not model.name,
            "model.add_tokens needs model.train_embeddings": model.add_tokens and not model.train_embeddings,
            "LoRA keeps the weights as they are: set model.clip_attention=false": model.clip_attention and model.lora,
            "optimizer.fsdp needs optimizer.name=adamw": self.optimizer.fsdp and self.optimizer.name != "adamw",
            "a rating needs puzzles in positions.file": positions.rated and not positions.file,
            "a stage's plies are for random play: with positions.file it needs a random_share": positions.file
            and any(
                each.plies and not positions.in_stage(n).random_share for n, each in enumerate(positions.stages, 1)
            ),
            "reward.puzzle needs puzzles in positions.file": self.reward.puzzle and not self.positions.file,
        }
        for message, conflict in (conflicts | self._generator_conflicts()).items():
            if conflict:
                raise ValueError(message)
        return self

    def _generator_conflicts(self) -> dict[str, Any]:
        generator, warmup = self.generator, self.warmup
        if not generator.url:
            return {"generator.lag needs generator.url": generator.lag}
        own_games = warmup.steps and warmup.moves and warmup.own_share and not warmup.file
        beyond = {
            "takes new weights only as an adapter: set model.lora, and model.name to its model": not self.model.lora,
            "cannot take new tokens' embeddings: set model.add_tokens=false": self.model.add_tokens,
            "samples from the whole vocabulary: set ppo.shortlist=false": self.ppo.shortlist,
            "cannot hold a reply to legal moves: set env.legal_only=false": self.env.legal_only,
            "cannot play the frozen copies of self-play: choose another env.opponent": "self" in self.env.lineup,
            "cannot play in the warm-up: set warmup.own_share=0": own_games,
            "cannot be compiled into the env's step: set compile=false": self.compile,
        }
        return {f"the server of generator.url {cause}": conflict for cause, conflict in beyond.items()} | {
            "generator.server_folder needs generator.folder": generator.server_folder and not generator.folder
        }
