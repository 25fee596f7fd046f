"""NumPy and SciPy each have a BLAS thread pool; alternating between them causes contention."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from threadpoolctl import threadpool_limits

P = ParamSpec("P")
R = TypeVar("R")


def limit_blas_threads(function: Callable[P, R]) -> Callable[P, R]:
    return cast(Callable[P, R], threadpool_limits.wrap(limits=1, user_api="blas")(function))
