"""What setup.py and compiling on demand decide. Importing it takes the standard library alone."""
