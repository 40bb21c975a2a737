"""Trainer: the step, accumulation, evaluation, phases, the guard, and optimizers by name."""
