"""The cases of test_memory_bound.py that stay within the bound only by spilling to disk, by cause."""

SPILLING = {
    "several results, transposes, reshapes or writes on a grid of chunks": """
        program-3-centred-backwards program-7-centred-backwards program-10-centred-forwards
        program-11-centred-backwards program-15-centred-backwards program-16-forwards
        program-27-centred-backwards program-31-centred-backwards program-37-backwards
        program-39-centred-backwards program-46-centred-forwards program-47-centred-backwards
        program-57-backwards
    """,
    "flattening an array that is chunked along a later axis transposes its chunks": """
        pt.scatter_nd-backwards-a1 pt.scatter_nd-centred-backwards-a1
        pt.embedding_bag-centred-backwards-a0+b1
    """,
    "a filter that is as long as the data has its windows cut into a grid of chunks": """
        pt.conv_transpose2d-backwards-b2 pt.conv_transpose3d-backwards-b2 pt.conv_transpose3d-backwards-b3
        pt.conv_transpose2d-centred-backwards-b2 pt.conv_transpose3d-centred-backwards-b2
        pt.conv_transpose3d-centred-backwards-b3 pt.conv_transpose3d-centred-backwards-b4
        pt.conv3d-forwards-a3+b3 pt.conv3d-backwards-a3+b3 pt.conv3d-centred-forwards-a3+b3
        pt.conv3d-centred-backwards-a3+b3
    """,
    "a gradient has several readers for the chunks of a later pass, and Dask orders them far apart": """
        pt.embedding_bag-backwards-b0 pt.embedding_bag-centred-backwards-b0
        pt.deform_conv2d-centred-backwards-a1+c1 pt.sparse_matmul-centred-backwards-b1+c0
        pt.grid_sample-centred-backwards-b2
    """,
    "chunks that are cut to bound their size are merged again, and wait for each other": """
        pt.conv_transpose2d-centred-backwards-a3 pt.conv_transpose3d-centred-backwards-a4
    """,
}
