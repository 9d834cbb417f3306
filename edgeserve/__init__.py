from edgeserve import collector

# Here, since each of our processes imports this first.
collector.hold_back()
