"""Rewriting a checkpoint in another format."""
