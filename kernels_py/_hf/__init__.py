"""transformers models on packed layers (docs/generate.md). Most of these need transformers to import."""
