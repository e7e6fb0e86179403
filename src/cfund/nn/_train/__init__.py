"""Training and evaluation: batches, steps, optimizers and MPI."""
