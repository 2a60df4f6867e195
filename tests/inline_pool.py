"""A pool that does its work at once, in the caller's thread."""

from concurrent.futures import Future


class InlinePool:
    def submit(self, work, *arguments):
        future = Future()
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future
