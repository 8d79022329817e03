"""The expression emitter: elementwise primitives as LLVM IR, for any executor to put loops around."""
