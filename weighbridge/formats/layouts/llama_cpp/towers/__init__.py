"""Restores the vision towers that llama.cpp keeps in `mmproj` files."""
