"""Connect to a running Ray cluster."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from clusters.connection.session import open_ray_session
from clusters.environment import RAY_CLIENT_ENVIRONMENT, override_environment
from clusters.errors import ClusterError
from clusters.ray_compatibility import resolve_cluster_address

_CONNECTION_TIMEOUT_SECONDS = 5


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to a cluster for the duration of the block. If Ray is already initialized, use that connection.

    Args:
        address: The `host:port` of the head node, or "auto" for RAY_ADDRESS or the cluster of this node.

    Raises:
        ClusterError: The cluster is not found, is unreachable or rejects the token.
    """
    with override_environment(RAY_CLIENT_ENVIRONMENT), ExitStack() as exit_stack:
        import ray

        if not ray.is_initialized():
            try:
                requested_address = os.environ.get("RAY_ADDRESS", "auto") if address == "auto" else address
                resolved_address = resolve_cluster_address(requested_address)
                _check_reachability(resolved_address)
                exit_stack.callback(ray.shutdown)
                exit_stack.enter_context(open_ray_session(address=resolved_address))
            except Exception as error:
                reason = " ".join(str(error).split())
                raise ClusterError(
                    f"cannot connect to the Ray cluster at {address}: {reason}. The driver must run on one of its"
                    " nodes, with the cluster's token in RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH"
                ) from None
        yield


def _check_reachability(address: str) -> None:
    """Raise OSError unless `address` accepts a TCP connection. `ray.init` would retry for several minutes."""
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECTION_TIMEOUT_SECONDS).close()
