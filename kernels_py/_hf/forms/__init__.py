"""Recognises what a module computes, by running its own code on random numbers. Names play no part."""
