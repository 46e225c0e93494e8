"""Chooses codes, scales and a mix of formats by running the source model on a text."""
