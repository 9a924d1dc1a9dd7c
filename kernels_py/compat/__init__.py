"""Other projects' interfaces over these kernels (docs/compat.md)."""
