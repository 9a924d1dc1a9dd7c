"""What each command of awq-kernels does with its parsed options."""
