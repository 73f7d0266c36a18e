"""Work that one process does for all, such as deciding about files."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import cast

from moe_ft import ranks
from moe_ft.errors import UserError

_is_alone = ContextVar("is_alone", default=False)  # inside such a call, the other ranks are already waiting


def on_first_rank[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Every rank calls the function and the first runs it. All get its result, or its refusal, so that none hangs."""

    @wraps(function)
    def shared(*arguments: P.args, **options: P.kwargs) -> T:
        if ranks.world_size() == 1 or _is_alone.get():
            return function(*arguments, **options)

        def outcome() -> tuple[T | None, Exception | None]:
            token = _is_alone.set(True)
            try:
                return function(*arguments, **options), None
            except (UserError, OSError) as error:
                return None, error
            finally:
                _is_alone.reset(token)

        result, failure = ranks.from_first(outcome)
        if failure:
            raise failure
        return cast(T, result)

    return shared
