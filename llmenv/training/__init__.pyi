from .api import train as train
from .result import TrainResult as TrainResult
