from .lm.model import LanguageModel as LanguageModel
from .lm.player import ModelPlayer as ModelPlayer
from .lm.policy import ModelPolicy as ModelPolicy
from .lm.tiny import tiny_model as tiny_model
from .lm.tiny import tiny_tokenizer as tiny_tokenizer
from .players import GreedyPlayer as GreedyPlayer
from .players import RandomPlayer as RandomPlayer
from .random_legal import RandomLegal as RandomLegal
