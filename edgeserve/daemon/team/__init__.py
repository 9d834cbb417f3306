"""What a daemon does with its pool: it plans with peers, and runs their requests. Imported once `up` is ready."""
