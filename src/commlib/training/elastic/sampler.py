"""`ElasticSampler`: dividing what is left of an epoch among the ranks that are there."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from commlib._util import checks
from commlib.training import basics

_VERSION = 1


class ElasticSampler:
    """Yields this rank's indices into a dataset, and divides the rest anew when the ranks change.

    Put it in the state, and call `record_batch` after each batch. The epoch's samples are dealt to
    the ranks round-robin, so the used ones are always a prefix of the epoch's order. The last round
    is padded with repeated samples, so that all ranks get the same number.

    Args:
        dataset: Anything that has a length.
        shuffle: Whether each epoch has a random order of its own.
        seed: The seed of that order, the same on all ranks.

    Raises:
        TypeError: `seed` is not an integer.
        ValueError: `seed` is negative, or `init` has not been called.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, checks.integer("seed", seed, 0)
        self.epoch = self.processed_num = 0
        self._is_resuming = False
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch. If that epoch has just been restored, go on from where it was saved.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            TypeError: `epoch` is not an integer.
            ValueError: `epoch` is negative.
        """
        if checks.integer("epoch", epoch, 0) != self.epoch or not self._is_resuming:
            self.epoch, self.processed_num = int(epoch), 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Record that every rank has used one more batch. Call it before the commit.

        Args:
            batch_idx: Accepted for compatibility with Horovod, and ignored.
            batch_size: The number of samples that each rank has used, the same on all ranks.

        Raises:
            TypeError: `batch_size` is not an integer.
            ValueError: `batch_size` is negative.
        """
        used = checks.integer("batch_size", batch_size, 0) * self.num_replicas
        self.processed_num = min(self.processed_num + used, len(self.dataset))

    def reset(self) -> None:
        """Divide the unused samples among the current ranks."""
        self.num_replicas, self.rank = basics.size(), basics.rank()
        self._start = self.processed_num

    def __len__(self) -> int:
        return -(-max(len(self.dataset) - self._start, 0) // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        self._is_resuming = False
        order = np.arange(len(self.dataset))
        if self.shuffle:
            # The one generator whose stream is the same in every version of NumPy.
            words = [*divmod(self.seed % 2**64, 2**32), self.epoch % 2**32]
            np.random.RandomState(words).shuffle(order)
        padded = np.resize(order[self._start :], len(self) * self.num_replicas)
        return iter(padded[self.rank :: self.num_replicas].tolist())

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, the seed and the number of used samples, the same on all ranks."""
        return {
            "version": _VERSION,
            "epoch": self.epoch,
            "processed_num": self.processed_num,
            "seed": self.seed,
            "length": len(self.dataset),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position, with any number of ranks.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            TypeError: An entry is missing, or is not an integer.
            ValueError: It has another version, or is from the middle of a dataset of another size.
        """
        if (version := state_dict.get("version")) != _VERSION:
            raise ValueError(
                f"the sampler's state has version {version!r}, but this commlib reads {_VERSION}"
            )
        names = ("epoch", "processed_num", "seed", "length")
        epoch, used, seed, length = (
            checks.integer(name, state_dict.get(name), 0) for name in names
        )
        if used and length != len(self.dataset):
            raise ValueError(
                f"the sampler's state is from the middle of a dataset of {length} samples, but "
                f"this one has {len(self.dataset)}"
            )
        self.epoch, self.processed_num, self.seed, self._is_resuming = epoch, used, seed, True
        self.reset()
