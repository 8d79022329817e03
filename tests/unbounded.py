"""The cases of test_memory_bound.py that stay within the bound only by spilling to disk, by cause."""

UNBOUNDED = {
    "selection holds histograms that are far larger than these chunks": """
        pt.median-backwards-a1 pt.median-centred-backwards-a1 pt.median-centred-forwards-a1
        pt.median-forwards-a1 pt.quantile-backwards-a1
    """,
    "several results, transposes, reshapes or writes on a grid of chunks": """
        program-11-centred-backwards program-15-centred-backwards program-16-forwards
        program-27-centred-backwards program-3-centred-backwards program-31-centred-backwards
        program-37-backwards program-39-centred-backwards
        program-47-centred-backwards program-7-centred-backwards
    """,
    "the gradient of a scatter, or a scatter after a pass, holds an operand": """
        pt.scatter-backwards-a1
        pt.scatter_along_axis-centred-backwards-b1+c1
        pt.scatter_along_axis-centred-forwards-b1+c1 pt.scatter_nd-backwards-a0 pt.scatter_nd-backwards-a1
        pt.scatter_nd-backwards-b0+c0 pt.scatter_nd-centred-backwards-a0 pt.scatter_nd-centred-backwards-a1
        pt.scatter_nd-centred-backwards-b0+c0 pt.scatter_nd-centred-forwards-b0+c0
    """,
    "the gradient of cumulative_prod joins chunks that are far apart": """
        xp.cumulative_prod_7-backwards-a0 xp.cumulative_prod_axis=-1_2_5-backwards-a1
        xp.cumulative_prod_axis=0_include_initial=True_3_2-backwards-a0
    """,
    "the order of the tasks holds chunks": """
        pt.avg_pool1d-backwards-a2 pt.deform_conv2d-backwards-c0+d0 pt.istft-backwards-a2
        pt.take-centred-backwards-a1+b0 pt.take-centred-backwards-a1+b1 xp.linalg.pinv_2_3_3-backwards-a2
    """,
}
