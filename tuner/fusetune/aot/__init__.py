"""Compiles Triton configs ahead of time, without the GPU that they are for."""
