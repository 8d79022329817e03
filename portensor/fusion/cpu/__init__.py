"""The CPU executor: kernels compiled with LLVM, run in cache-sized tiles on a pool of threads."""
