"""QuantLinear, and for each layout a storage that knows its buffers."""
