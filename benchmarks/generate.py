"""Measure a model trained on `pgn` openings with plain `generate` and python-chess, and none of llmenv.

python -m benchmarks.generate runs/openings/model
"""

import argparse
import math
import random
from collections import Counter

import chess
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.baselines import transcript


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--positions", type=int, default=600, help="random-play openings at plies 1-9, one sample each")
    args = parser.parse_args()
    lm, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token, rng, boards, moves = tokenizer.eos_token, random.Random(1), [], Counter()
    while len(boards) < args.positions:
        board = chess.Board()
        for _ in range(rng.randint(1, 9)):
            board.push(rng.choice(list(board.legal_moves) or [chess.Move.null()]))
        boards += [board] * (all(board.move_stack) and not board.is_game_over())
    boards.sort(key=chess.Board.ply)
    torch.manual_seed(0)
    for part in (boards[start : start + 64] for start in range(0, len(boards), 64)):
        inputs = tokenizer(
            [transcript(board) for board in part], return_tensors="pt", padding=True, padding_side="left"
        )
        out = lm.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=7, pad_token_id=tokenizer.eos_token_id)
        for board, tokens in zip(part, out[:, inputs["input_ids"].shape[1] :], strict=True):
            word, *_ = [*tokenizer.decode(tokens).partition(tokenizer.eos_token)[0].split(), ""]
            spelled = [board.san(move) for move in board.legal_moves]
            if word in spelled + [san.rstrip("+#") for san in spelled]:
                moves[word.rstrip("+#")] += 1
    legal = moves.total()
    entropy = -sum(count / legal * math.log2(count / legal) for count in moves.values())
    print(f"{legal / len(boards):.1%} of {len(boards)} legal, {len(moves)} distinct moves, {entropy:.2f} bits")


if __name__ == "__main__":
    main()
