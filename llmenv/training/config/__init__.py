"""A run's settings, and the recipes that state them."""
