"""Loading a packed model, and saving it again."""
