"""Expressions as machine code through LLVM, with one draw in each SIMD lane."""
