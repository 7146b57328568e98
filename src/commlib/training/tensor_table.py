"""Which ranks have announced which operations. The table is the same on all ranks."""

from commlib.training.signatures import Signature

JOIN = "join"


class TensorTable:
    def __init__(self, size: int) -> None:
        self._size = size
        # By key, and then by rank, both in the order of their announcement.
        self.entries: dict[str, dict[int, Signature]] = {}

    def record(self, rank: int, signature: Signature) -> None:
        self.entries.setdefault(signature.key, {})[rank] = signature

    def withdraw(self, key: str, priority: float) -> list[int]:
        """Remove the announcements of `key` that have this priority, and return their ranks."""
        entry = self.entries.get(key, {})
        ranks = [rank for rank, signature in entry.items() if signature.priority == priority]
        for rank in ranks:
            del entry[rank]
        if not entry:
            self.entries.pop(key, None)
        return ranks

    def missing(self, key: str) -> list[int]:
        """Return the ranks that have neither announced `key` nor joined."""
        present = {*self.entries.get(key, ()), *self.entries.get(JOIN, ())}
        return [rank for rank in range(self._size) if rank not in present]

    def take_ready(self) -> list[dict[int, Signature]]:
        """Remove and return the entries that no rank is missing from, highest priority first."""
        joined = self.entries.get(JOIN, {}).keys()
        ready = [
            key for key, entry in self.entries.items() if len(joined | entry.keys()) == self._size
        ]
        entries = [self.entries.pop(key) for key in ready]
        return sorted(entries, key=lambda entry: -max(each.priority for each in entry.values()))
