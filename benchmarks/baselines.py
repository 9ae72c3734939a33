"""What a competent user would write with transformers and python-chess alone."""

import random
from collections.abc import Callable
from typing import Any

import chess
import torch
from torch import Tensor
from transformers import LogitsProcessorList, StaticCache


def transcript(board: chess.Board) -> str:
    """The prompt of the `pgn` format."""
    text = chess.Board().variation_san(board.move_stack)
    return f"{text} {board.fullmove_number}.".lstrip() if board.turn == chess.WHITE else text


def generate_games(lm: Any, tokenizer: Any, games: int, moves: int, every: int) -> float:
    """One batched, constrained `generate` for each move. Only each `every`-th is run; the rest are random."""
    rng, boards, texts, made = random.Random(0), [chess.Board() for _ in range(games)], ["1."] * games, 0
    end = tokenizer.eos_token_id
    for number in range(moves):
        rows = [row for row, board in enumerate(boards) if not board.is_game_over()]
        chosen = [rng.choice(list(boards[row].legal_moves)) for row in rows]
        if number % every == every // 2:
            options = []
            for row in rows:
                legal = list(boards[row].legal_moves)
                spelled = tokenizer([" " + boards[row].san(move).rstrip("+#") for move in legal])["input_ids"]
                options.append({(*tokens, end): move for tokens, move in zip(spelled, legal, strict=True)})
            inputs = tokenizer([texts[row] for row in rows], return_tensors="pt", padding=True, padding_side="left")
            width = inputs["input_ids"].shape[1]
            out = lm.generate(
                **inputs.to(lm.device),
                do_sample=True,
                top_k=0,
                max_new_tokens=8,
                pad_token_id=end,
                logits_processor=LogitsProcessorList([_only(options, width, end)]),
            )
            answers = out[:, width:].tolist()
            chosen = [
                each[tuple(tokens[: tokens.index(end) + 1])] for each, tokens in zip(options, answers, strict=True)
            ]
            made += len(rows)
        for row, move in zip(rows, chosen, strict=True):
            texts[row] += " " + boards[row].san_and_push(move)
            if replies := list(boards[row].legal_moves):
                texts[row] += f" {boards[row].san_and_push(rng.choice(replies))} {number + 2}."
    return made


def _only(options: list[dict[tuple[int, ...], chess.Move]], width: int, end: int) -> Callable[[Tensor, Tensor], Tensor]:
    def constrain(ids: Tensor, scores: Tensor) -> Tensor:
        allowed = torch.full_like(scores, -torch.inf)
        for row, written in enumerate(map(tuple, ids[:, width:].tolist())):
            following = {each[len(written)] for each in options[row] if each[: len(written)] == written != each}
            allowed[row, list(following) or [end]] = 0
        return scores + allowed

    return constrain


@torch.no_grad()
def bare_decoding(lm: Any, head: Tensor, rows: int, steps: int) -> None:
    """One token a forward pass, into a preallocated cache, with the same small `head` [K, D]."""
    cache = StaticCache(config=lm.config, max_cache_len=steps)
    tokens = torch.zeros(rows, 1, dtype=torch.int64, device=lm.device)
    for _ in range(steps):
        torch.nn.functional.linear(lm.base_model(input_ids=tokens, cache=cache).last_hidden_state[:, -1], head)


def update_per_move(lm: Any, tokens: Tensor, moves: list[tuple[list[int], list[int]]], budget: int) -> None:
    """Forward and backward over one sequence for each (context, columns chosen), `budget` tokens at a time."""
    moves = sorted(moves, key=lambda move: len(move[0]), reverse=True)
    while moves:
        width = len(moves[0][0])
        rows = max(1, budget // width)
        part, moves = moves[:rows], moves[rows:]
        ids = torch.tensor([context + [0] * (width - len(context)) for context, _ in part], device=lm.device)
        places = [
            (row, len(context) - len(chosen) + number, column)
            for row, (context, chosen) in enumerate(part)
            for number, column in enumerate(chosen)
        ]
        row, position, column = torch.tensor(places, device=lm.device).T
        hidden = lm.base_model(input_ids=ids, use_cache=False).last_hidden_state[row, position]
        logits = torch.nn.functional.linear(hidden, lm.get_output_embeddings().weight[tokens])
        torch.nn.functional.cross_entropy(logits.float(), column).backward()
    lm.zero_grad()
