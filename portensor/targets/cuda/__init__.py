"""The CUDA target: fused kernels lowered to PTX and launched through the CUDA driver."""
