"""The part of a worker that computes: one generic decoder and its sampler."""
