"""Write a data set for supervised fine-tuning, from a player's moves or a file's."""

import argparse
import sys

from llmenv.cli.options import PLAYERS, add_prompt_options, read_options
from llmenv.common.quoting import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # The defaults are those of `write_dataset`.
    add = parser.add_argument
    add("source", metavar="PLAYER", help=f"{PLAYERS}; or a file of games or puzzles")
    add("--out", required=True, metavar="FILE", help="a .jsonl or .parquet file")
    add("--limit", type=int, metavar="N", help="rows to write (default: 10,000, or all of a file)")
    add("--game", metavar="NAME", help="default: the one the model was trained on, else chess")
    add("--opponent", metavar="PLAYER", help="whom the player meets (default: random)")
    add("--positions", metavar="FILE", help="where its games start (default: after up to eight random plies)")
    add("--device", metavar="D", help="where local models run (default: cpu)")
    add("--seed", type=int, metavar="N", help="default: 0")
    add = add_prompt_options(parser)
    add("--max-cost", type=float, metavar="X", help="stop once endpoints with prices have cost this much")


def run(args: argparse.Namespace) -> None:
    from llmenv.integrations.datasets import write_dataset

    written = write_dataset(**read_options(args))
    left_out = f"{written.repeated:,} repeated and {written.held_out:,} held-out positions left out"
    lines = [f"Wrote {written.rows:,} rows to {args.out}; {left_out}.", *written.skips.summary().splitlines()]
    if written.stopped:
        lines.append(f"Stopped early, as {written.stopped}.")
    print(*map(printable, lines), sep="\n", file=sys.stderr)
