"""Mistral's own folders, `consolidated.safetensors` and `params.json`, in transformers' form."""
