"""The modules that take the place of transformers' own."""
