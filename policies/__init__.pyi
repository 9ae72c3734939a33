from .lm.model import LanguageModel as LanguageModel
from .lm.player import ModelPlayer as ModelPlayer
from .lm.policy import ModelPolicy as ModelPolicy
from .players import GreedyPlayer as GreedyPlayer
from .players import RandomPlayer as RandomPlayer
from .random_legal import RandomLegal as RandomLegal
