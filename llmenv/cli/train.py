"""Fine-tune a model with PPO, and compare it before and after."""

import argparse
import shlex

from llmenv.cli.options import add_prompt_options, read_prompt
from llmenv.prompting.options import PromptOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", nargs="?", metavar="RECIPE", help="quickstart (default), games, chat, another or a TOML file")
    add("--model", metavar="M", help="a Hugging Face name, a model folder or a run folder to start from")
    add("--positions", metavar="FILE", help="start games from this file's positions")
    add("--out", metavar="DIR", help="the run folder, which must be new (default: runs/RECIPE)")
    add("--seed", type=int, metavar="N")
    add("--device", metavar="D", help="cpu (default), cuda, cuda:N or auto")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting, as in ppo.lr=1e-4")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--iterations", type=int, metavar="N", help="stop after N iterations of PPO")
    budget.add_argument("--minutes", type=float, metavar="M", help="stop after M minutes, warm-up included")
    add("--checkpoint-every", type=int, metavar="N", help="steps between checkpoints")
    add("--resume", metavar="DIR", help="continue this run from its last checkpoint")
    add_prompt_options(parser)


def run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from llmenv.training.api import train
    from llmenv.training.config.recipe import parse_override

    flags = {"model.name": args.model, "positions.file": args.positions}
    flags |= {name: getattr(args, name) for name in ("seed", "device", "iterations", "minutes", "checkpoint_every")}
    fields = PromptOptions.model_fields
    flags |= {f"prompt.{fields[name].alias or name}": value for name, value in read_prompt(args).items()}
    settings = dict(map(parse_override, args.set)) | {key: value for key, value in flags.items() if value is not None}
    result = train(args.recipe, out=args.out, settings=settings, resume=args.resume)
    if result.metrics:  # Only the main process has them.
        console = Console(markup=False, highlight=False)
        console.print(result)
        start = ["--opponent", "random", "--position", result.position] if result.position else []
        command = shlex.join(["llmenv", "play", str(result.folder), *start])
        console.print(f"The model is in {result.folder / 'model'}. Try: {command}", soft_wrap=True)
