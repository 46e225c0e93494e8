"""Merges a PEFT LoRA adapter into its base model, as views."""
