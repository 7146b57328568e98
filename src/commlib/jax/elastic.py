"""Elastic training for JAX: `hvd.elastic`. See docs/elastic.md.

An `ObjectState` holds pytrees as it does any value. Its commits are copies in the host's memory,
so a step may donate its arguments.
"""

import jax

from commlib.jax.ordering import finish_queued
from commlib.training import elastic
from commlib.training.elastic import *  # noqa: F403
from commlib.training.elastic import frameworks

__all__ = elastic.__all__

frameworks.callback_error_types.append(jax.errors.JaxRuntimeError)
frameworks.drains.append(finish_queued)
# A jitted function has the rank and the size in its shapes and constants.
frameworks.resets.append(jax.clear_caches)
