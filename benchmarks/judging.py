"""What the reward functions for TRL cost, beside generating the completions that they judge."""

from collections.abc import Iterator

import torch

from benchmarks.harness import Result, Setup, race
from llmenv.integrations.trl import dataset, reward_functions
from llmenv.policies.lm.loading import load_model

PROMPTS, SAMPLES, TOKENS = 128, 8, 4


def run(setup: Setup) -> Iterator[Result]:
    lm, tokenizer, *_ = load_model(setup.model, setup.device)
    tokenizer.pad_token = tokenizer.eos_token
    rows = dataset(size=PROMPTS).to_list()
    rows = [row for row in sorted(rows, key=lambda row: len(row["prompt"])) for _ in range(SAMPLES)]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    completions: list[str] = []

    @torch.no_grad()
    def generate() -> float:
        for start in range(0, len(rows), 64):
            inputs = tokenizer(
                columns["prompt"][start : start + 64], return_tensors="pt", padding=True, padding_side="left"
            )
            out = lm.generate(
                **inputs.to(lm.device), do_sample=True, max_new_tokens=TOKENS, pad_token_id=tokenizer.eos_token_id
            )
            completions.extend(tokenizer.batch_decode(out[:, inputs["input_ids"].shape[1] :]))
        return len(rows)

    def judge() -> float:
        return min(len(function(completions, **columns)) for function in reward_functions())

    generated, judged = race(setup, generate, judge, repeats=1)
    yield Result("Judging 1,024 completions", "completions/s", judged, "generating them", generated, 100)
