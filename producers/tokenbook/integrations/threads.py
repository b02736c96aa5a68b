"""A thread pool whose tasks inherit the tags of the submitting code."""

from collections.abc import Callable
from concurrent import futures
from contextvars import copy_context


class ThreadPoolExecutor(futures.ThreadPoolExecutor):
    """Each task runs in a copy of its submitter's context, which also holds the OpenTelemetry span."""

    def submit[**Parameters, Result](
        self, fn: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> futures.Future[Result]:
        context = copy_context()
        return super().submit(lambda: context.run(fn, *args, **kwargs))
