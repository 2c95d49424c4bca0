"""The trainer, with its batches, targets, losses and checkpoints."""
