"""What every layer uses: argument checks, rules for gradients, and folders on disk."""
