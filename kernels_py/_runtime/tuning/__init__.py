"""The table of measured plans, and its use at run time. The search that fills it is in _tools/tune."""
