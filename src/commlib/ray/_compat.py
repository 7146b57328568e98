"""Every use of Ray's private names."""

from commlib._util.compat import PrivateNames

_private = PrivateNames("ray", "2.50 to 2.54")


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Return each node's unused resources by its id. Ray's public call gives only their sum."""
    return dict(_private.resolve("ray._private.state:available_resources_per_node")())
