"""Every setting of a training run. A recipe is these, as TOML; docs/recipes.md explains each."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

FORMAT_VERSION = 1


def _ordered(plies: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= plies[0] <= plies[1]:
        raise ValueError("expected [low, high] with 0 <= low <= high")
    return plies


Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Plies = Annotated[tuple[int, int], AfterValidator(_ordered)]
Schedule = Literal["constant", "linear", "cosine"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Model(Section):
    name: str = ""  # Empty for the built-in model, which the next five describe.
    format: str = ""
    layers: Count = 4
    width: Count = 96
    heads: Count = 6
    context: Count = 256
    lora: Whole = 0
    train_embeddings: bool = True
    gradient_checkpointing: bool = False


class Prompt(Section):
    format: str = ""
    text: str = ""
    answer: str = ""
    reasoning: Whole = 0
    legal_moves: bool = False


class Positions(Section):
    file: str = ""
    plies: Plies = (0, 0)
    random_share: Share = 0.0
    random_plies: Plies = (0, 0)
    greedy_share: Share = 0.0
    winning_share: Share = 0.0
    count: Count = 4096
    refresh: Count = 50


class Env(Section):
    opponent: str = "random"
    color: str = "mover"
    on_illegal: Literal["retry", "forfeit", "random"] = "forfeit"
    max_moves: Count = 1
    legal_only: bool = False
    freeze_every: Count = 50


class Reward(Section):
    legal: float = 0.0
    penalty: float = 1.0
    result: float = 1.0
    material: float = 0.0
    check: float = 0.0
    variety: Weight = 0.0
    puzzle: float = 0.0
    engine: float = 0.0
    engine_player: str = "uci:stockfish,depth=6"
    engines: Count = 2


class Warmup(Section):
    steps: Whole = 0
    share: Share = 0.6
    file: str = ""
    batch: Count = 32
    lr: Positive = 1e-4
    schedule: Schedule = "linear"
    greed: Weight = 0.0


class PPO(Section):
    baseline: Literal["group", "value"] = "group"
    envs: Count = 256
    group: Annotated[int, Field(ge=2)] = 8
    steps: Count = 32
    temperature: Positive = 1.0
    gamma: Share = 1.0
    lam: Share = 0.95
    epochs: Count = 1
    minibatches: Count = 1
    lr: Positive = 1e-5
    schedule: Schedule = "constant"
    clip: Positive = 0.2
    value: Weight = 0.5
    legality: Weight = 0.0
    kl: Weight = 0.0
    target_kl: Weight = 0.0


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    weight_decay: Weight = 0.0
    max_grad_norm: Positive = 1.0
    tokens_per_pass: Count = 4096
    fsdp: bool = False


class Evaluation(Section):
    positions: Count = 512
    plies: Plies = (0, 80)
    samples: Count = 8
    games: Whole = 64
    moves: Count = 40
    every: Whole = 0
    best: Literal["legal_rate", "material_lead", "wins"] = "legal_rate"


class Settings(Section):
    format_version: Count = FORMAT_VERSION
    game: str = "chess"
    seed: int = 0
    device: str = "cpu"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool = False
    minutes: Weight | None = None
    iterations: Whole | None = None
    checkpoint_every: Whole = 200
    logger: Literal["tensorboard", "csv", "wandb", "mlflow", "trackio", "none"] = "tensorboard"
    model: Model = Model()
    prompt: Prompt = Prompt()
    positions: Positions = Positions()
    env: Env = Env()
    reward: Reward = Reward()
    warmup: Warmup = Warmup()
    ppo: PPO = PPO()
    optimizer: Optimizer = Optimizer()
    evaluation: Evaluation = Evaluation()

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        ppo, env, model, groups = self.ppo, self.env, self.model, self.ppo.baseline == "group"
        conflicts = {
            "give minutes or iterations, but not both": (self.minutes is None) == (self.iterations is None),
            f"ppo.envs ({ppo.envs}) must be a multiple of ppo.group ({ppo.group})": groups and ppo.envs % ppo.group,
            "env.color=alternate would split groups: use random": groups and env.color == "alternate",
            "env.opponent=none needs env.max_moves=1": env.opponent == "none" and env.max_moves > 1,
            "model.width must be a multiple of model.heads": not model.name and model.width % model.heads,
            "model.lora needs a pretrained model.name": model.lora and not model.name,
            "optimizer.fsdp needs optimizer.name=adamw": self.optimizer.fsdp and self.optimizer.name != "adamw",
            "reward.puzzle needs puzzles in positions.file": self.reward.puzzle and not self.positions.file,
        }
        for message, conflict in conflicts.items():
            if conflict:
                raise ValueError(message)
        return self
