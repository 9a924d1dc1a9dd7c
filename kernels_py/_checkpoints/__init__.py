"""Hugging Face checkpoints on disk: their files, their configs and their layers' tensors."""
