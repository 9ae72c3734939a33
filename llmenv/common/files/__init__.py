"""Streaming text, tables and JSON Lines from files as people really save them."""
