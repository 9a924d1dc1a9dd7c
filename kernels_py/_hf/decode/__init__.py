"""What speeds up a decoding step: attention, the FP8 cache and CUDA graphs."""
