"""``torch.nn.functional`` in terms of our ops, for traced tensors. The tests and the manual read this table.

Each restatement has torch's signature, and gives None for a call that it does not cover. Its examples are
lists of arguments, whose tensors the tests define.
"""

from . import layers, left_out, pointwise, spatial  # noqa: F401  Each fills a table.
