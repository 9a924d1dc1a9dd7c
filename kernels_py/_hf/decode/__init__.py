"""The decoding step that `generate` replays, and what speeds up transformers' own."""
