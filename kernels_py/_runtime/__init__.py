"""The native side at run time: loading or compiling an extension, and asking its planner."""
