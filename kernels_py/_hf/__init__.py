"""transformers models on packed layers (docs/models.md). Most of these need transformers to import."""
