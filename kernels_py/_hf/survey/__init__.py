"""Matches a checkpoint's tensors to the modules of a model that has no weights yet."""
