"""NumPy's and torch's own spellings of standard functions, so that tracers can follow them too.

Only forms that mean just what the standard's function means are restated. A method's name starts with a dot.
"""

from .forms import LAID_OUT
from .numpy import numpy_call
from .torch import torch_call

__all__ = ["LAID_OUT", "numpy_call", "torch_call"]
