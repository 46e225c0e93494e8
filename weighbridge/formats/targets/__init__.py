"""Targets: what a request may ask for. Each joins schemes, a layout and a container."""
