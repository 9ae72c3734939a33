"""Ratings on one scale, from a tournament with a fixed ladder of opponents."""
