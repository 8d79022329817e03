"""Derivatives of the products over a list of entries."""

from .table import define

define(
    "sparse_product",
    "values x sources targets size",
    values=lambda xp, g, x, sources, targets: xp.sampled_product(g, x, targets, sources),
    x=lambda xp, g, values, sources, targets, shape: xp.sparse_product(values, g, targets, sources, shape[0]),
)
define(
    "sampled_product",
    "a b in_a in_b",
    a=lambda xp, g, b, in_a, in_b, shape: xp.sparse_product(g, b, in_b, in_a, shape[0]),
    b=lambda xp, g, a, in_a, in_b, shape: xp.sparse_product(g, a, in_a, in_b, shape[0]),
)
