from . import games as games
from . import policies as policies
from . import transforms as transforms
from .checking import check as check
from .factory import make as make
from .games.errors import InputError as InputError
from .games.errors import RunError as RunError
from .games.styles import Template as Template
