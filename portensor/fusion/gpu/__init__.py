"""The GPU executor: the planner's kernels as PTX, launched through the CUDA driver."""
