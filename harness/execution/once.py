"""Work that several threads need, done by the first and awaited by the rest."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Once(Generic[_Value]):
    def __init__(self) -> None:
        self._futures: dict[Hashable, Future[_Value]] = {}
        self._mutex = threading.Lock()

    def get(self, key: Hashable, work: Callable[[], _Value]) -> _Value:
        own: Future[_Value] = Future()
        with self._mutex:
            future = self._futures.setdefault(key, own)
        if future is own:
            try:
                own.set_result(work())
            except Exception as error:
                own.set_exception(error)
        return future.result()
