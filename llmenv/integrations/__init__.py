"""llmenv's games, rewards and data for other trainers. Each module imports what it bridges to."""
