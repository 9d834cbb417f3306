"""What the API, the pool and the engine share of networking."""
