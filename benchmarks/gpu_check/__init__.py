"""Proves the CUDA path on a real card, and times it. docs/gpu.md explains the table."""
