"""Record and compare reinforcement-learning trajectories."""
