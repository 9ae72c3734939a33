"""Hugging Face causal language models as token policies and as players."""
