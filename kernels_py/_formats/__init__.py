"""The packed layouts (docs/format.md), a module and a record each. Nothing here needs native code."""
