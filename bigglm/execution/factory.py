"""Selection of the executor from the `client` argument."""

import contextlib
import sys
from typing import Any

from bigglm.core.control import Control
from bigglm.errors import UsageError
from bigglm.execution.reduction import Executor
from bigglm.execution.threads import ThreadExecutor
lazy from bigglm.execution.cluster import ClusterExecutor


def choose_executor(client: Any, control: Control) -> Executor:
    # If `distributed` is not imported, no Client exists and its import time can be avoided.
    distributed = sys.modules.get("distributed")
    if client is None and distributed:
        with contextlib.suppress(ValueError):
            client = distributed.Client.current()
        with contextlib.suppress(ValueError):
            # Inside a task, waiting for other tasks could deadlock the cluster.
            client = None if distributed.get_worker() else client
    if client is None or client is False:
        return ThreadExecutor(control)
    if not isinstance(client, str) and not (distributed and isinstance(client, distributed.Client)):
        raise UsageError(
            "client must be a distributed.Client, a scheduler address, None or False, "
            f"not {type(client).__name__}."
        )

    return ClusterExecutor(client, control)
