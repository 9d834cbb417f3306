"""What the daemon tells of itself: the status, its event stream and the metrics."""
