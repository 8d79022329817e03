"""The cases of test_memory_bound.py that are known to hold too much, by cause. Each must go on failing."""

UNBOUNDED = {
    "a factorisation holds its matrix": """
        xp.linalg.qr_2_4-centred-forwards-a0 xp.linalg.qr_4_2-centred-forwards-a0
        xp.linalg.svd_False_2_4-centred-forwards-a0 xp.linalg.svd_False_4_2-centred-forwards-a0
        xp.linalg.svdvals_2_4-centred-forwards-a0 xp.linalg.svdvals_4_2-centred-forwards-a0
    """,
    "a scan holds its chunks": """
        pt.cumulative_max-centred-forwards-a1 pt.cumulative_min-centred-forwards-a1
        xp.cumulative_prod_7-backwards-a0 xp.cumulative_prod_7-centred-forwards-a0
        xp.cumulative_prod_axis=-1_2_5-backwards-a0 xp.cumulative_prod_axis=-1_2_5-backwards-a1
        xp.cumulative_prod_axis=-1_2_5-centred-forwards-a1
        xp.cumulative_prod_axis=0_include_initial=True_3_2-backwards-a0
        xp.cumulative_prod_axis=0_include_initial=True_3_2-centred-forwards-a0
        xp.cumulative_sum_7-backwards-a0 xp.cumulative_sum_7-centred-forwards-a0
        xp.cumulative_sum_axis=-1_2_5-centred-forwards-a1
        xp.cumulative_sum_axis=0_include_initial=True_3_2-backwards-a0
        xp.cumulative_sum_axis=0_include_initial=True_3_2-centred-forwards-a0 xp.prod_2_3_2-backwards-a0
        xp.prod_2_3_2-backwards-a1 xp.prod_2_3_2-backwards-a2 xp.prod_axis=1_2_3_2-backwards-a1
        xp.prod_axis=_0_-1_keepdims=True_2_3_2-backwards-a0
        xp.prod_axis=_0_-1_keepdims=True_2_3_2-backwards-a2
    """,
    "a scatter holds its operand": """
        pt.scatter-backwards-a0 pt.scatter-backwards-a1 pt.scatter-centred-backwards-a0
        pt.scatter-centred-backwards-a1 pt.scatter-centred-backwards-a1+b0+c1
        pt.scatter-centred-backwards-b0+c1 pt.scatter-centred-forwards-a0 pt.scatter-centred-forwards-a1
        pt.scatter_along_axis-backwards-a1 pt.scatter_along_axis-backwards-b1+c1
        pt.scatter_along_axis-centred-backwards-a1 pt.scatter_along_axis-centred-backwards-b1+c1
        pt.scatter_along_axis-centred-forwards-a1 pt.scatter_along_axis-centred-forwards-b1+c1
        pt.scatter_nd-backwards-a0 pt.scatter_nd-backwards-a0+b0+c0 pt.scatter_nd-backwards-a1
        pt.scatter_nd-backwards-a1+b0+c0 pt.scatter_nd-backwards-b0+c0 pt.scatter_nd-centred-backwards-a0
        pt.scatter_nd-centred-backwards-a1 pt.scatter_nd-centred-backwards-a2+c1
        pt.scatter_nd-centred-backwards-b0+c0 pt.scatter_nd-centred-forwards-a0
        pt.scatter_nd-centred-forwards-a1 pt.scatter_nd-centred-forwards-b0+c0
    """,
    "chunks that are read again wait for a task that was ready earlier": """
        pt.adaptive_avg_pool1d-centred-forwards-a2 pt.adaptive_avg_pool2d-centred-forwards-a2
        pt.adaptive_avg_pool2d-centred-forwards-a3 pt.adaptive_avg_pool3d-centred-forwards-a2
        pt.adaptive_avg_pool3d-centred-forwards-a3 pt.avg_pool1d-centred-forwards-a2
        pt.conv2d-centred-backwards-a1+b1 pt.conv2d-centred-backwards-a2+b2 pt.conv2d-centred-forwards-a2+b2
        pt.conv3d-centred-backwards-a1+b1 pt.conv3d-centred-backwards-a2+b2 pt.conv3d-centred-backwards-a3+b3
        pt.conv3d-centred-backwards-b0+c0 pt.conv3d-centred-forwards-a2+b2 pt.conv3d-centred-forwards-a3+b3
        pt.conv_transpose1d-centred-forwards-b2 pt.conv_transpose2d-centred-backwards-a1+b0
        pt.conv_transpose2d-centred-forwards-b2 pt.conv_transpose2d-centred-forwards-b3
        pt.conv_transpose3d-centred-forwards-b2 pt.conv_transpose3d-centred-forwards-b3
        pt.conv_transpose3d-centred-forwards-b4 pt.cross_entropy-centred-backwards-a1+c0
        pt.deform_conv2d-centred-forwards-a1+c1 pt.deform_conv2d-centred-forwards-c0+d0
        pt.embedding-centred-backwards-a0 pt.gather_nd-centred-backwards-a0 pt.gather_nd-centred-backwards-a1
        pt.glu-centred-backwards-a1 pt.glu-centred-forwards-a1 pt.group_norm-centred-backwards-a1+b0+c0
        pt.istft-centred-forwards-a2 pt.matrix_mul-centred-backwards-a2+b2
        pt.max_pool1d-centred-forwards-a2 pt.max_pool2d-centred-forwards-a2 pt.max_pool2d-centred-forwards-a3
        pt.max_pool3d-centred-forwards-a2 pt.max_pool3d-centred-forwards-a3 pt.max_pool3d-centred-forwards-a4
        pt.nll_loss-centred-backwards-a1+c0 pt.take-centred-backwards-a1 pt.take-centred-backwards-a1+b0
        pt.take-centred-backwards-a1+b1 pt.take_along_axis-centred-backwards-a1 pt.top_k-centred-backwards-a1
        xp.linalg.cross_2_3_1_3-centred-forwards-a0 xp.linalg.matrix_norm_fro_2_3_2-centred-forwards-a1
        xp.linalg.matrix_norm_fro_2_3_2-centred-forwards-a2
    """,
    "selection keeps histograms for many chunks": """
        pt.median-backwards-a1 pt.median-centred-backwards-a1 pt.median-centred-forwards-a1
        pt.median-forwards-a1
    """,
    "the order of the tasks holds chunks": """
        pt.adaptive_avg_pool2d-forwards-a2 pt.adaptive_avg_pool3d-forwards-a2
        pt.adaptive_avg_pool3d-forwards-a3 pt.avg_pool1d-backwards-a2 pt.avg_pool3d-backwards-a4
        pt.conv2d-forwards-a2+b2 pt.conv3d-backwards-a4 pt.conv3d-forwards-a2+b2 pt.conv3d-forwards-a3+b3
        pt.conv_transpose1d-backwards-a2 pt.conv_transpose2d-backwards-a3 pt.conv_transpose2d-backwards-b2
        pt.conv_transpose2d-backwards-b3 pt.conv_transpose2d-forwards-b2 pt.conv_transpose2d-forwards-b3
        pt.conv_transpose3d-backwards-b2 pt.conv_transpose3d-backwards-b3 pt.conv_transpose3d-forwards-b2
        pt.conv_transpose3d-forwards-b3 pt.conv_transpose3d-forwards-b4 pt.grid_sample-backwards-a1
        pt.group_norm-backwards-a1+b0+c0 pt.lstsq-backwards-a1+b0 pt.max_pool3d-backwards-a4
        pt.max_pool3d-forwards-a3 pt.max_pool3d-forwards-a4
    """,
}
