"""Training around uhm.fit: environments, workers, tracking, stacks, and older runs."""
