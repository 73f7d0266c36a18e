"""The error that means "change your input", as opposed to a fault in moe_ft."""


class UserError(ValueError):
    """A mistake that the user can fix. The command line prints its message alone and exits with status 2."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose full text often runs to paragraphs."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
