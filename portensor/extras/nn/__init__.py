"""Neural-network functions, with the semantics of ``torch.nn.functional`` and ``axis`` for ``dim``."""

from .activations import gelu, log_softmax, softmax
from .normalization import layer_norm

__all__ = ["gelu", "layer_norm", "log_softmax", "softmax"]
