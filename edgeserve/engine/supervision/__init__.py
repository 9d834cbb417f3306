"""The daemon's side of an engine: starting its process, watching it, and keeping requests alive when it dies."""
