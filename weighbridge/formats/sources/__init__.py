"""Sources: what a request may name. Each joins a container with the layouts that it may hold."""
