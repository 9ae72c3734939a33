"""Small tokenizers and randomly initialised models, made without a download."""

import random
import string
from functools import cache

import chess
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend

CHAT = (
    "{% for message in messages %}[{{ message.role }}]\n{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
LETTERS = string.ascii_letters + string.digits + string.punctuation + " \n"


def random_game(seed, plies=300, fen=chess.STARTING_FEN):
    rng, board = random.Random(seed), chess.Board(fen)
    while len(board.move_stack) < plies and not board.is_game_over():
        board.push(rng.choice(list(board.legal_moves)))
    return board


@cache
def tokenizer(kind="characters"):
    """`characters`, byte-level `bpe`, or `sentencepiece` (with a BOS token and a leading space)."""
    if kind == "characters":
        backend = Tokenizer(models.WordLevel({t: n for n, t in enumerate(["</s>", "<unk>", *LETTERS])}, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
        return TokenizersBackend(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>", chat_template=CHAT)
    backend = Tokenizer(models.BPE())
    if kind == "bpe":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = list(LETTERS.replace(" ", "▁"))
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 150, special_tokens=["</s>", "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    games = [chess.Board().variation_san(random_game(seed, 120).move_stack) for seed in range(12)]
    backend.train_from_iterator(games, trainer)
    if kind == "sentencepiece":
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return TokenizersBackend(tokenizer_object=backend, eos_token="</s>", bos_token="<s>", chat_template=CHAT)


def model(tokens, architecture="gpt2", seed=0, **settings):
    """Two narrow layers, with weights large enough that the context matters."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
    if architecture not in ("gpt2", "bloom", "gpt_neo"):
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 8}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(architecture, vocab_size=len(tokens), initializer_range=0.2, **sizes | ids | settings)
    return AutoModelForCausalLM.from_config(config).eval()


def save_model(folder, kind="characters", architecture="gpt2"):
    """A model folder, as a user would have one."""
    model(tokenizer(kind), architecture).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return folder
