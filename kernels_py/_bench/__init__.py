"""The benchmark behind `awq-kernels bench` (docs/performance.md)."""
