"""Prompts and replies: the turn of a language model, as text on the host and as tokens on the device."""
