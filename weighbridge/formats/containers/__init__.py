"""Containers are files of named arrays. They know no number format and no model."""
