"""Lowering of elementwise primitives to LLVM IR. Each target puts its own loops around them."""
