"""What the tools share: random layers, float64 formulas, timers and the choice of a device."""
