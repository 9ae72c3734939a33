"""Game-independent utilities: errors, files, options and statistics."""
