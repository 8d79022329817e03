"""The CPU target: kernels compiled with LLVM, run in cache-sized blocks on a thread pool."""
