"""The cases of test_memory_bound.py that stay within the bound only by spilling to disk, by cause."""

UNBOUNDED = {
    "several results, transposes, reshapes or writes on a grid of chunks": """
        program-11-centred-backwards program-15-centred-backwards program-16-forwards
        program-27-centred-backwards program-3-centred-backwards program-31-centred-backwards
        program-37-backwards program-39-centred-backwards
        program-47-centred-backwards program-7-centred-backwards
    """,
    "the order of the tasks holds chunks": """
        pt.istft-backwards-a2 pt.scatter_nd-backwards-a1 pt.scatter_nd-centred-backwards-a1
    """,
}
