"""An error that a framework has turned into text is still recognized, by its tag."""

import pytest

from commlib.errors import CommTimeoutError, PeerLostError
from commlib.training import callback_errors
from commlib.training.elastic import frameworks
from commlib.training.elastic.errors import is_caused_by


def through_a_framework(error):
    """Return an error that has only the start of the callback's message, and not its type."""

    def callback():
        raise error

    with pytest.raises(type(error)) as caught:
        callback_errors.tagging(callback)()
    return RuntimeError(f"an op failed with {str(caught.value)[:60]}...")


def test_the_original_is_found_among_others():
    first = PeerLostError("rank 2 died\n" + "and so on " * 20, [2])
    quoted = [through_a_framework(first), through_a_framework(CommTimeoutError("late", [1]))]
    originals = [callback_errors.original_of(str(each)) for each in quoted]
    assert [(type(x), x.ranks) for x in originals] == [
        (PeerLostError, [2]),
        (CommTimeoutError, [1]),
    ]
    assert str(originals[0]) == str(first) == "rank 2 died\n" + "and so on " * 20
    assert originals[0].__traceback__ is None


def test_elastic_training_goes_by_the_original_and_not_by_the_words(monkeypatch):
    failure = PeerLostError("rank 2 died", [2])
    assert is_caused_by(through_a_framework(failure), failure)
    assert not is_caused_by(through_a_framework(CommTimeoutError("PeerLostError: ")), failure)
    assert not is_caused_by(RuntimeError("PeerLostError: rank 2 died"), failure)

    # A callback of the program's own, such as a tf.py_function, adds no tag.
    monkeypatch.setattr(frameworks, "callback_error_types", [OSError])
    assert is_caused_by(OSError("a callback failed"), failure)
