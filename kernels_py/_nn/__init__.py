"""QuantLinear, tensor parallelism, decode attention and KV caches, for any PyTorch program."""
