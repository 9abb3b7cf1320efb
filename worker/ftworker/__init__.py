"""The worker daemon: it holds one stage of the model and runs the steps that reach it."""
