"""What one way to place a model takes, in memory and in time. Pure."""
