"""Key/value caches in the ordinary [B, Hkv, T, D] layout (docs/reference/attention.md)."""
