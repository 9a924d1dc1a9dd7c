"""What setup.py decides, on the standard library alone."""
