"""Measuring on CUDA: the GPU's own clock, and its state."""
