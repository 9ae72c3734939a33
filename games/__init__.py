"""Rules as batched tensors, and the TorchRL env that advances them."""

import lazy_loader

from llmenv.common.files.skips import Skips

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["Skips"]
