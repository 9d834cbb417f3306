"""The life of `edgeserve up`, which puts the daemon, its API and its pool together."""
