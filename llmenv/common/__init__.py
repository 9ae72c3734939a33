"""What is about no game: errors, files, options and statistics."""
