"""Every op beside its formula by hand, on each backend, forwards and backwards."""
