"""Where an estimator keeps its checkpoints: any address that fsspec can open."""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

import fsspec

__all__ = ["DBFSLocalStore", "FilesystemStore", "HDFSStore", "LocalStore", "Store"]


class Store:
    """A folder of runs. Only the driver opens it, so its credentials never reach Spark.

    Args:
        prefix_path: A folder, or an address that fsspec can open.
        train_path: No effect: rows never pass through a store.
        val_path: No effect.
        test_path: No effect.
        runs_path: Where the runs go, by default `runs` under `prefix_path`.
        save_runs: Whether to write checkpoints.
        storage_options: Arguments for the fsspec file system, such as credentials.
        **options: More arguments for the file system.

    Raises:
        ValueError: `prefix_path` is not a path or an address, or fsspec does not know its protocol.
    """

    def __init__(
        self,
        prefix_path: str | os.PathLike[str],
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        runs_path: str | os.PathLike[str] | None = None,
        save_runs: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(prefix_path, str | os.PathLike) or not os.fspath(prefix_path):
            raise ValueError(f"a store needs a folder or an fsspec address, not {prefix_path!r}")
        self.prefix_path = os.fspath(prefix_path)
        options |= storage_options or {}
        address = self.prefix_path if runs_path is None else os.fspath(runs_path)
        self.fs, root = fsspec.core.url_to_fs(address, **options)
        self._runs: str = posixpath.join(root, "runs") if runs_path is None else root
        self._save_runs = save_runs
        is_plain = not options and _without_credentials(address) == address
        self.public_arguments = None
        """The arguments that recreate this store, or None if they might hold a secret."""
        if is_plain:
            runs = self._runs if "://" not in address else None
            self.public_arguments = {
                "prefix_path": _without_credentials(self.prefix_path),
                "runs_path": runs or (None if runs_path is None else address),
                "save_runs": save_runs,
            }

    @staticmethod
    def create(prefix_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> "Store":
        """Return the kind of store that suits an address.

        Args:
            prefix_path: A folder, or an address that fsspec can open.
            *args: The further arguments of `Store`.
            **kwargs: The same, by name.

        Raises:
            ValueError: As for `Store`.
        """
        is_dbfs = str(prefix_path).startswith("dbfs:/") and os.path.isdir("/dbfs")
        return (DBFSLocalStore if is_dbfs else FilesystemStore)(prefix_path, *args, **kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({_without_credentials(self.prefix_path)!r})"

    def saving_runs(self) -> bool:
        """Return whether estimators write checkpoints to this store."""
        return self._save_runs

    def get_runs_path(self) -> str:
        """Return the folder of all runs. Like the other paths, it is a path within `fs`."""
        return self._runs

    def get_run_path(self, run_id: str) -> str:
        """Return a run's folder.

        Args:
            run_id: The run's name.

        Raises:
            TypeError: `run_id` is not a string.
            ValueError: `run_id` is not the name of one folder.
        """
        return posixpath.join(self._runs, check_run_id(run_id))

    def get_checkpoint_path(self, run_id: str) -> str:
        """Return the folder of a run's checkpoints.

        Args:
            run_id: The run's name.

        Raises:
            TypeError: `run_id` is not a string.
            ValueError: `run_id` is not the name of one folder.
        """
        return posixpath.join(self.get_run_path(run_id), "checkpoints")

    def get_logs_path(self, run_id: str) -> str:
        """Return a folder for a run's logs. commlib writes nothing there.

        Args:
            run_id: The run's name.

        Raises:
            TypeError: `run_id` is not a string.
            ValueError: `run_id` is not the name of one folder.
        """
        return posixpath.join(self.get_run_path(run_id), "logs")

    def exists(self, path: str) -> bool:
        """Return whether a file or folder exists.

        Args:
            path: A path within `fs`.
        """
        return bool(self.fs.exists(path))

    def read(self, path: str) -> bytes:
        """Return a file's contents.

        Args:
            path: A path within `fs`.

        Raises:
            FileNotFoundError: There is no such file.
        """
        return bytes(self.fs.cat_file(path))

    def write(self, path: str, data: bytes) -> None:
        """Create or replace a file, and create its folder if that is missing.

        Args:
            path: A path within `fs`.
            data: The contents.
        """
        self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        with self.fs.open(path, "wb") as file:
            file.write(data)

    def write_text(self, path: str, text: str) -> None:
        """Do the same as `write`, with text in UTF-8.

        Args:
            path: A path within `fs`.
            text: The contents.
        """
        self.write(path, text.encode())


class FilesystemStore(Store):
    """Horovod's name for a store at any address."""


class LocalStore(FilesystemStore):
    """A folder of the driver's. The executors need not see it."""


class HDFSStore(FilesystemStore):
    """A folder on HDFS.

    Args:
        prefix_path: The folder, with or without `hdfs://`.
        **options: Those of `Store`, and `host`, `port`, `user`, `kerb_ticket` and `extra_conf`.
    """

    def __init__(self, prefix_path: str, **options: Any) -> None:
        address = prefix_path if "://" in prefix_path else f"hdfs://{prefix_path}"
        super().__init__(address, **options)


class DBFSLocalStore(LocalStore):
    """A `dbfs:/` address, reached through its mount on a Databricks driver.

    Args:
        prefix_path: The address.
        *args: The further arguments of `Store`.
        **kwargs: The same, by name.
    """

    def __init__(self, prefix_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().__init__(re.sub("^dbfs:/+", "/dbfs/", os.fspath(prefix_path)), *args, **kwargs)


def check_run_id(run_id: Any) -> str:
    if not isinstance(run_id, str):
        raise TypeError(f"run_id must be a string, not {run_id!r}")
    if run_id in ("", ".", "..") or set(run_id) & set("/\0"):
        raise ValueError(f"run_id must be the name of one folder, not {run_id!r}")
    return run_id


def _without_credentials(address: str) -> str:
    if "://" not in address:
        return address
    return re.sub(r"://[^/]*:.*@", "://", address).partition("?")[0]
