"""Wall time until distilgpt2's opening moves are 60% legal: llmenv beside TRL's GRPO trainer.

Both get the same positions, the reward +1 for a legal move and −1 otherwise, 16 positions × 8 samples a
step, frozen embeddings, no KL penalty, and fp32 on the same threads. The clock runs over training steps
alone, and stops when the last 512 samples, all from new positions, are 60% legal.

    python -m benchmarks.grpo --lr 1e-4 3e-4
"""

import argparse
import sys
import tempfile
import time
from collections import deque

import chess
import torch

import llmenv
from benchmarks.baselines import transcript
from llmenv.games import Starts
from llmenv.games.chess import Chess

MODEL, PLIES, POSITIONS, SAMPLES = "distilbert/distilgpt2", (0, 9), 16, 8


class Finished(Exception):
    pass


class Clock:
    def __init__(self, goal: float, limit: float) -> None:
        self.goal, self.limit, self.recent, self.steps, self.seconds = goal, limit, deque(maxlen=4), 0, 0.0

    def note(self, legal_rate: float, seconds: float) -> None:
        self.recent.append(legal_rate)
        self.steps, self.seconds = self.steps + 1, seconds
        print(f"step {self.steps}: {legal_rate:.0%} legal at {seconds:.0f} s", file=sys.stderr)
        if self.rate >= self.goal or seconds > self.limit:
            raise Finished

    @property
    def rate(self) -> float:
        return sum(self.recent) / 4


def with_llmenv(lr: float, seed: int, clock: Clock) -> None:
    settings = {"iterations": 10**6, "seed": seed, "logger": "none", "checkpoint_every": 0, "reward.variety": 0}
    settings |= {"ppo.lr": lr, "ppo.schedule": "constant", "ppo.envs": POSITIONS * SAMPLES, "ppo.group": SAMPLES}
    settings |= {"positions.plies": PLIES, "evaluation.positions": 1, "evaluation.games": 0, "precision": "fp32"}

    def watch(line: dict) -> None:
        if line["phase"] == "ppo":
            clock.note(line["legal_rate"], line["seconds"])

    with tempfile.TemporaryDirectory() as folder:
        llmenv.train("openings", out=folder, settings=settings, callback=watch)


def with_trl(lr: float, seed: int, clock: Clock) -> None:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    rows, start = [], [0.0]
    for record in Starts.random(Chess(), PLIES, seed=seed).records():
        board = chess.Board()
        for move in record.moves:
            board.push_uci(move)
        spelled = [board.san(move) for move in board.legal_moves]
        rows.append({"prompt": transcript(board), "legal": spelled + [san.rstrip("+#") for san in spelled]})

    def reward(completions: list[str], legal: list[list[str]], **_: object) -> list[float]:
        right = [
            text[:1] == " " and (text.split() or [""])[0] in moves
            for text, moves in zip(completions, legal, strict=True)
        ]
        clock.note(sum(right) / len(right), time.perf_counter() - start[0])
        return [1.0 if each else -1.0 for each in right]

    class Start(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            start[0] = time.perf_counter()

    lm, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    lm.get_input_embeddings().requires_grad_(False)
    tokenizer.pad_token = tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            learning_rate=lr,
            lr_scheduler_type="constant_with_warmup",
            warmup_steps=10,
            per_device_train_batch_size=POSITIONS * SAMPLES,
            num_generations=SAMPLES,
            max_completion_length=4,  # Enough for nearly every opening move and the token after it.
            beta=0.0,
            disable_dropout=True,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            max_steps=10**6,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            seed=seed,
        )
        options = {"args": config, "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
        trainer = GRPOTrainer(lm, reward, callbacks=[Start()], **options)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def main() -> None:
    trainers = {"llmenv": with_llmenv, "trl": with_trl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-5, 1e-4, 3e-4], help="tried for both trainers")
    parser.add_argument("--only", nargs="+", choices=trainers, default=list(trainers))
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a try is given up")
    parser.add_argument("--goal", type=float, default=0.6)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.only:
        limit = args.limit
        for lr in args.lr:
            clock = Clock(args.goal, limit)
            try:
                trainers[name](lr, args.seed, clock)
            except Finished:
                reached = clock.rate >= args.goal
                limit = min(limit, clock.seconds) if reached else limit  # A slower rate cannot be the best.
                print(
                    f"{name}, lr {lr:g}, {torch.get_num_threads()} threads: {clock.rate:.0%} legal after "
                    f"{clock.seconds:.0f} s and {clock.steps} steps{'' if reached else ' (given up)'}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
