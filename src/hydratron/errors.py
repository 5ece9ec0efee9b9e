class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and the fix, and needs no traceback."""
