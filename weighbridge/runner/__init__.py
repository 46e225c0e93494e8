"""Runs any checkpoint through the modules of transformers. Importing a module here loads torch."""
