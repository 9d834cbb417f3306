"""The routes that only the daemon's owner may call."""
