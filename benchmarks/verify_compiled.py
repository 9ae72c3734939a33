"""Compares the compiled step with the eager one, under each vector instruction set that this CPU offers."""

import os
import subprocess
import sys
import tempfile

import torch

import llmenv
from llmenv.games.chess import Chess
from llmenv.policies import RandomLegal, tiny_tokenizer

STACKS = [
    {"format": "pgn", "opponent": "random", "on_illegal": "retry"},
    {"format": "pieces", "opponent": "greedy", "on_illegal": "random"},
]
STEPS = 300


def play(compile, options):
    tokenizer = tiny_tokenizer(Chess(), Chess().formats[options["format"]])
    options = {"num_envs": 37, "legal_only": True, "material": 0.1, "random_plies": (0, 200), "max_moves": 9, **options}
    env = llmenv.make("chess", tokenizer, compile=compile, **options)
    policy = RandomLegal(env)
    td = env.reset()
    for step in range(STEPS):
        td = policy(td)
        td["action"][step % 7 :: 7] = 5  # Spoils some attempts.
        td = env.step(td)
        yield td["next"].clone()
        td = env.restart(env.step_mdp(td))


def compare():
    for options in STACKS:
        torch.compiler.reset()
        for found, expected in zip(play(True, options), play(False, options), strict=True):
            torch.testing.assert_close(found.to_dict(), expected.to_dict())
        print(f"{torch.backends.cpu.get_cpu_capability()}, {options['format']}: {STEPS} equal steps", flush=True)


if __name__ == "__main__":
    if "ATEN_CPU_CAPABILITY" in os.environ:
        compare()
        sys.exit()
    offered = torch.cpu.get_capabilities()
    for name in ["default"] + ["avx2"] * bool(offered.get("avx2")) + ["avx512"] * bool(offered.get("avx512_f")):
        command = [sys.executable, "-m", "benchmarks.verify_compiled"]
        with tempfile.TemporaryDirectory() as cache:  # Inductor would reuse code that it wrote for another set.
            variables = {"ATEN_CPU_CAPABILITY": name, "TORCHINDUCTOR_CACHE_DIR": cache}
            subprocess.run(command, env=os.environ | variables, check=True)
