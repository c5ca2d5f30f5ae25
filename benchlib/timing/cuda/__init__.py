"""Measuring on CUDA: the GPU's own clock, its state, and processes that serve several rounds."""
