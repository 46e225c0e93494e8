"""The HTTP API never imports torch or transformers."""
