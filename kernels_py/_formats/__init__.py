"""The packed layouts (docs/reference/format.md), a module and a record each. None needs native code."""
