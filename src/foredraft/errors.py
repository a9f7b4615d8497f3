class InputError(ValueError):
    """Something the user can correct. The message names the cause and the remedy."""
