"""An embedding model's process, and the daemon's handle on it."""
