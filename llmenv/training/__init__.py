"""Fine-tuning a language model with token-level PPO. `trainer.py` holds the loop."""
