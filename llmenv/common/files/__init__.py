"""Streaming readers for text, tables and JSON Lines, and safe writers."""
