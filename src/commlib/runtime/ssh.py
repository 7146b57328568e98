"""The ssh command that starts a host's agent, and the meaning of its errors."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import commlib
from commlib._util import checks

COMMAND_VARIABLE = "COMMLIB_SSH_COMMAND"

_OPTIONS = (
    "BatchMode=yes",  # A prompt becomes an error.
    # What a user's configuration may hold for interactive logins.
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
)

# The host may have any version of commlib, so this uses only what every version has.
_BOOTSTRAP = """\
import sys
try:
    import commlib
    if commlib.__version__ != sys.argv[1]:
        sys.exit(f"commlib: it has commlib {commlib.__version__}, and the launcher {sys.argv[1]}")
    from commlib.runtime.agent import main
except Exception as error:
    sys.exit(f"commlib: {sys.executable} cannot import commlib there: {error!r}")
main()
"""

_ADVICE = {
    "REMOTE HOST IDENTIFICATION HAS CHANGED": (
        "its host key has changed. If that is expected, remove the old one with ssh-keygen -R"
    ),
    "Host key verification failed": (
        "ssh would ask whether to trust its host key. Log in once by hand, or add the key to "
        "known_hosts"
    ),
    "Permission denied (": (
        "ssh would ask for a password or a passphrase, or its key is refused. Install a key "
        "there, and give it to ssh-agent or to -i"
    ),
}

# What ssh adds whenever a jump host's ssh ends, after the line that says why.
_JUMP_HOST_NOISE = re.compile(
    "stdio forwarding failed|Connection closed by UNKNOWN port 65535"
    "|kex_exchange_identification: Connection closed by remote host"
)
_DROPPED = re.compile(r"Connection (closed|reset) by (?!UNKNOWN)\S+ port \d+")


@dataclass(frozen=True, kw_only=True)
class Ssh:
    """How to reach the other hosts.

    Args:
        command: The program and its options, split as a shell would. The default is
            `COMMLIB_SSH_COMMAND`, or else `ssh`.
        port: The port of the hosts' sshd.
        identity_file: The private key.

    Raises:
        ValueError: The port is out of range, or the command has an unclosed quote.
    """

    command: str | None = None
    port: int | None = None
    identity_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.port is not None:
            checks.integer("ssh's port", int(self.port), 1, 65535)
        self._program()

    def argv(self, host: str) -> list[str]:
        """Return the command that starts a shell on a host.

        Args:
            host: Its name or address, perhaps behind `user@`.
        """
        words = [*self._program(), "-T", "-x"]
        for option in _OPTIONS:
            words += ["-o", option]
        if self.port is not None:
            words += ["-p", str(self.port)]
        if self.identity_file is not None:
            words += ["-i", os.fspath(self.identity_file)]
        # The login shell may be csh or fish, so it gets nothing that needs quotes.
        return [*words, "--", host, "exec /bin/sh"]

    def _program(self) -> list[str]:
        text = self.command or os.environ.get(COMMAND_VARIABLE, "")
        try:
            return shlex.split(text) or ["ssh"]
        except ValueError as error:
            raise ValueError(f"cannot split the ssh command {text!r}: {error}") from None


def script(folder: str, variables: Mapping[str, str]) -> bytes:
    """Return what turns a shell into the agent, in `folder` and with this process's interpreter."""
    quote = shlex.quote

    def require(test: str, complaint: str) -> str:
        return f"{test} || {{ printf '%s\\n' {quote('commlib: ' + complaint)} >&2; exit 1; }}"

    python = sys.executable
    same = "Every host needs it at the same path"
    lines = [
        require(f"cd {quote(folder)}", f"it cannot enter the launcher's folder {folder}. {same}"),
        require(f"test -x {quote(python)}", f"it lacks the launcher's Python, {python}. {same}"),
        *(f"export {name}={quote(value)}" for name, value in variables.items()),
        # With -P, a file such as queue.py in the folder cannot hide one of Python's.
        "exec " + shlex.join([python, "-P", "-c", _BOOTSTRAP, commlib.__version__]),
    ]
    # In braces, so that the shell has read it all before the agent takes over the input.
    return os.fsencode("{\n" + "\n".join(lines) + "\n}\n")


def last_lines(stderr: bytes) -> str:
    """Return the end of what ssh and the remote side printed, fit for one line of a report."""
    lines = [line.strip() for line in stderr.decode(errors="replace").splitlines() if line.strip()]
    lines = [line for line in lines if not _JUMP_HOST_NOISE.fullmatch(line)] or lines
    return re.sub(r"[\x00-\x1f\x7f]", " ", " / ".join(lines[-2:]))


def was_dropped(stderr: bytes) -> bool:
    """Tell whether an sshd hung up and gave no reason, as a busy one does."""
    text = stderr.decode(errors="replace")
    if "denied" in text.lower():  # To repeat a login that was refused could lock the account.
        return False
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    # Behind a jump host, a host that hangs up leaves nothing but that noise.
    only_noise = bool(lines) and all(map(_JUMP_HOST_NOISE.fullmatch, lines))
    return only_noise or bool(_DROPPED.search(text))


def explain(stderr: bytes, status: int) -> str:
    """Say why ssh ended before its agent was ready."""
    text = stderr.decode(errors="replace")
    if ours := re.findall(r"^commlib: (.*)", text, re.MULTILINE):
        return str(ours[-1])
    for symptom, advice in _ADVICE.items():
        if symptom in text:
            return f"{advice} ({last_lines(stderr)})"
    if was_dropped(stderr):
        advice = "an sshd keeps hanging up. A busy one may need a higher MaxStartups"
        return f"{advice} ({last_lines(stderr)})"
    return last_lines(stderr) or f"ssh ended with status {status}, and gave no reason"
