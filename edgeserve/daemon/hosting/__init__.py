"""Loaded models: planning, starting and unloading each, within the RAM and the GPUs that they share."""
