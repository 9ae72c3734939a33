"""What training, evaluation and rating need to keep their work and resume it."""
