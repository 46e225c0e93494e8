"""A request names a source. Each one joins a container with the layouts that it may hold."""
