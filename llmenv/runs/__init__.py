"""Run folders, journals and resuming, for training, evaluation and rating."""
