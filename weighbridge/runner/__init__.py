"""Runs any checkpoint through the modules of transformers. Most modules here load torch."""
