class BuildError(RuntimeError):
    """The environment asks for a build that cannot be made."""
