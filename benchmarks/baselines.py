"""What a competent user would write with transformers and python-chess alone."""

import random
from collections.abc import Callable
from inspect import signature
from typing import Any

import chess
import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, GenerationConfig, LogitsProcessorList


class _InPlaceLayer(DynamicLayer):
    """Faster than the stock caches: `DynamicCache` copies itself at each step, and `StaticCache` attends to padding."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.stores = [x.new_empty(*x.shape[:2], self.capacity, x.shape[3]) for x in (keys, values)]
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[:, :, start:end] = new
        self.keys, self.values = (store[:, :, :end] for store in self.stores)
        return self.keys, self.values


def make_cache(lm: Any, capacity: int) -> Cache:
    return Cache(layers=[_InPlaceLayer(capacity) for _ in range(lm.config.num_hidden_layers)])


def cache_argument(lm: Any) -> str:
    """Its name depends on the version of transformers."""
    return "cache" if "cache" in signature(lm.base_model.forward).parameters else "past_key_values"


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


@torch.no_grad()
def cached_games(lm: Any, tokenizer: Any, games: int, moves: int, head: Tensor) -> float:
    """A hand-written loop that keeps one cache for whole games, and computes only the `head` [K] of the output layer.

    Each pass takes one token a row, sampled or from the reply, as continuous batching does. So no row is padded.
    """
    rng, boards, made = random.Random(0), [chess.Board() for _ in range(games)], 0
    end, cache = tokenizer.eos_token_id, make_cache(lm, 10 * moves)
    weight = lm.get_output_embeddings().weight[head]
    column = {token: number for number, token in enumerate(head.tolist())}

    def options(board: chess.Board) -> dict[tuple[int, ...], chess.Move]:
        legal = list(board.legal_moves)
        spelled = tokenizer([" " + board.san(move).rstrip("+#") for move in legal])["input_ids"]
        return {(*ids, end): move for ids, move in zip(spelled, legal, strict=True)}

    new = {row: tokenizer("1.")["input_ids"] for row in range(games)}
    turns = {row: (options(board), ()) for row, board in enumerate(boards)}
    while turns:
        ids = torch.tensor([[new[row].pop(0) if row in turns else end] for row in range(games)], device=lm.device)
        hidden = lm.base_model(input_ids=ids, **{cache_argument(lm): cache}).last_hidden_state[:, -1]
        logits = torch.nn.functional.linear(hidden, weight).float().cpu()
        for row, (spellings, written) in list(turns.items()):
            if new[row]:
                continue
            following = list({each[len(written)] for each in spellings if each[: len(written)] == written})
            token = following[int(logits[row, [column[each] for each in following]].softmax(0).multinomial(1))]
            turns[row], new[row], board = (spellings, (*written, token)), [token], boards[row]
            if token != end:
                continue
            board.push(spellings[(*written, token)])
            made += 1
            reply = "" if board.is_game_over() else board.san_and_push(rng.choice(list(board.legal_moves)))
            if board.is_game_over() or board.fullmove_number > moves:
                del turns[row], new[row]
            else:
                turns[row], new[row] = (
                    (options(board), ()),
                    tokenizer(f" {reply} {board.fullmove_number}.")["input_ids"],
                )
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
    cache = make_cache(lm, steps)
    tokens = torch.zeros(rows, 1, dtype=torch.int64, device=lm.device)
    for _ in range(steps):
        hidden = lm.base_model(input_ids=tokens, **{cache_argument(lm): cache}).last_hidden_state[:, -1]
        torch.nn.functional.linear(hidden, head)


def _sampling(lm: Any, budget: int, **options: Any) -> GenerationConfig:
    end = lm.generation_config.eos_token_id
    return GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=budget, eos_token_id=end, pad_token_id=end, **options
    )


@torch.no_grad()
def generate_batched(lm: Any, prompts: list[list[int]], group: int, budget: int) -> float:
    """One `generate` for a `group` of replies to each prompt, as trainers call it. Returns the tokens generated."""
    config = _sampling(lm, budget, num_return_sequences=group)
    ids, mask = _left_padded(prompts, config.pad_token_id, lm.device)
    return _until_stop(lm.generate(ids, attention_mask=mask, generation_config=config)[:, ids.shape[1] :], config)


def _left_padded(prompts: list[list[int]], pad: int, device: torch.device) -> tuple[Tensor, Tensor]:
    width = max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(each)) + each for each in prompts], device=device)
    return ids, torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=device)


def _until_stop(replies: Tensor, config: Any) -> int:
    ends = replies == config.eos_token_id
    return int((ends.cumsum(1) <= ends).sum())


def generate_replies(lm: Any, prompts: list[list[int]], group: int, budget: int) -> float:
    """The same, tuned by hand: each prompt is computed once, and copied into a preallocated cache."""
    config, width = _sampling(lm, budget), max(map(len, prompts))
    ids, mask = _left_padded(prompts, config.pad_token_id, lm.device)
    shared, cache = make_cache(lm, width), make_cache(lm, width + budget)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    lm.base_model(**{name: value[:, :-1] for name, value in inputs.items()}, **{cache_argument(lm): shared})
    for source, layer in zip(shared.layers, cache.layers, strict=True):
        layer.update(source.keys.repeat_interleave(group, 0), source.values.repeat_interleave(group, 0))
    ids, mask = ids.repeat_interleave(group, 0), mask.repeat_interleave(group, 0)
    out = lm.generate(ids, attention_mask=mask, generation_config=config, **{cache_argument(lm): cache})
    return _until_stop(out[:, width:], config)


def batch_continuously(lm: Any, prompts: list[list[int]], group: int, budget: int) -> float:
    """The same with transformers' continuous batching. A group shares its prompt's pages, and every request fits."""
    from transformers import ContinuousBatchingConfig

    page, requests = 32, len(prompts) * group
    pages = 2 * requests * ((max(map(len, prompts)) + budget) // page + 2)
    batching = ContinuousBatchingConfig(page_size=page, num_blocks=pages, max_batch_tokens=512)
    replies = lm.generate_batch(prompts, _sampling(lm, budget, num_return_sequences=group), batching).values()
    if sum(each.error is None for each in replies) != requests:
        raise RuntimeError("continuous batching did not finish every request")
    return sum(len(each.generated_tokens) for each in replies)


Sequence = tuple[list[int], list[tuple[int, int]]]
"""A context, and for each token that was sampled in it: the position before it, and its column."""


def update_sequences(lm: Any, tokens: Tensor | slice, sequences: list[Sequence], budget: int) -> None:
    """Forward and backward over plain sequences with masked losses, `budget` tokens at a time."""
    sequences = sorted(sequences, key=lambda each: len(each[0]), reverse=True)
    while sequences:
        width = len(sequences[0][0])
        rows = max(1, budget // width)
        part, sequences = sequences[:rows], sequences[rows:]
        ids = torch.tensor([context + [0] * (width - len(context)) for context, _ in part], device=lm.device)
        places = [(row, *place) for row, (_, sampled) in enumerate(part) for place in sampled]
        row, position, column = torch.tensor(places, device=lm.device).T
        hidden = lm.base_model(input_ids=ids, use_cache=False).last_hidden_state[row, position]
        logits = torch.nn.functional.linear(hidden, lm.get_output_embeddings().weight[tokens])
        torch.nn.functional.cross_entropy(logits.float(), column).backward()
    lm.zero_grad()
