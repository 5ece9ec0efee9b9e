JSON_ERRORS = (ValueError, RecursionError)  # the second is for values nested too deeply for the stack


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and the fix, and needs no traceback."""


def causes(error: BaseException) -> list[BaseException]:
    """The error and all that led to it, as libraries often wrap the one that tells the reason."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
