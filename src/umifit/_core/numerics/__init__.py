"""Compilation, SIMD, interpolation, optimizers, special functions and p-values."""
