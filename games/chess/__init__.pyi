from .boards import Boards as Boards
from .files.readers import read_games as read_games
from .game import Chess as Chess
from .game import perft as perft
from .replies import judge as judge
