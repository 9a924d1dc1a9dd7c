"""Other projects' interfaces over these kernels (docs/reference/compat.md)."""
