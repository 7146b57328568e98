"""Making the CUDA messages of one `batch_isend_irecv` a batch of the communicator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from commlib.communicator import Communicator
from commlib.torch_distributed._compat import current_batch


class P2PBatches(threading.local):
    """PyTorch posts the messages one by one, so the first starts a batch and the last ends it."""

    _messages: object = None
    _left = 0

    @contextmanager
    def posting(self, comm: Communicator) -> Iterator[None]:
        """The block posts one message of a CUDA tensor."""
        messages = current_batch()
        if messages is not self._messages:
            self._end(comm)  # which an interrupt between two messages has left open
            if messages is not None:
                comm._start_batch()
                self._messages, self._left = messages, sum(x.tensor.is_cuda for x in messages)
        try:
            yield
        except BaseException:
            self._end(comm)
            raise
        self._left -= 1
        if self._left <= 0:
            self._end(comm)

    def _end(self, comm: Communicator) -> None:
        if self._messages is not None:
            self._messages = None
            comm._end_batch()
