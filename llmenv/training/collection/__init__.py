"""Playing games for training: starts, opponents, rewards, collectors and their trajectories."""
