"""Layouts: the names and configs under which runtimes store schemes, read and written."""
