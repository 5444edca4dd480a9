"""Detection of workers that are frozen, or paused at their memory limit.

Dask waits five minutes for a frozen worker and then restarts it, and waits indefinitely for a
paused one. Here the worker is left running, because a task that holds the GIL looks the same.
"""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Client

from kmeans_dask.execution.cluster.private_api import reassign_tasks

logger = logging.getLogger("kmeans_dask")

STALL_TIMEOUT_SECONDS = 30.0
# During a longer gap between polls, the scheduler may not have processed heartbeats either.
_MAX_POLL_GAP_SECONDS = 5.0


@dataclasses.dataclass
class _WorkerActivity:
    last_heartbeat: float
    silent_seconds: float = 0.0
    paused_seconds: float = 0.0
    is_reported: bool = False
    is_evacuated: bool = False


class StallDetector:
    """Reports stalled workers, and reassigns the tasks that `get_pending_keys()` wait for."""

    def __init__(self, client: Client, get_pending_keys: Callable[[], list[Key]]) -> None:
        self._client, self._get_pending_keys = client, get_pending_keys
        self._activities: dict[str, _WorkerActivity] = {}
        self._last_poll_time = time.monotonic()
        self._reassign_timeout = STALL_TIMEOUT_SECONDS

    async def check_workers(self, workers: Mapping[str, Any]) -> None:
        """Process one poll of the scheduler: the description of each worker, by address."""
        elapsed_seconds = min(time.monotonic() - self._last_poll_time, _MAX_POLL_GAP_SECONDS)
        self._last_poll_time = time.monotonic()
        self._activities = {
            address: self._update_activity(address, worker, elapsed_seconds)
            for address, worker in workers.items()
        }
        for address, activity in self._activities.items():
            if max(activity.silent_seconds, activity.paused_seconds) >= STALL_TIMEOUT_SECONDS:
                await self._handle_stall(address, workers[address], activity)

    def _update_activity(
        self, address: str, worker: Mapping[str, Any], elapsed_seconds: float
    ) -> _WorkerActivity:
        activity = self._activities.get(address) or _WorkerActivity(worker["last_seen"])
        if worker["last_seen"] == activity.last_heartbeat:
            activity.silent_seconds += elapsed_seconds
            return activity
        if activity.is_evacuated:
            # It may have been busy. With a constant timeout, such a task would move forever.
            self._reassign_timeout = max(self._reassign_timeout, 2 * activity.silent_seconds)
        if worker["status"] != "paused" or activity.is_evacuated:
            return _WorkerActivity(worker["last_seen"])
        activity.paused_seconds += activity.silent_seconds + elapsed_seconds
        activity.last_heartbeat, activity.silent_seconds = worker["last_seen"], 0.0
        return activity

    async def _handle_stall(
        self, address: str, worker: Mapping[str, Any], activity: _WorkerActivity
    ) -> None:
        if not activity.is_reported:
            activity.is_reported = True
            problem = (
                f"has not responded for {activity.silent_seconds:.0f} s"
                if activity.silent_seconds >= STALL_TIMEOUT_SECONDS
                else f"has been paused for {activity.paused_seconds:.0f} s at its memory limit of "
                f"{worker['memory_limit'] / 1e9:.1f} GB. Reduce `chunk_size` or `cache`"
            )
            logger.warning(
                "Worker %s %s. Its tasks move to other workers, if there are any.", address, problem
            )
        is_frozen = activity.silent_seconds >= self._reassign_timeout
        if is_frozen or activity.paused_seconds >= STALL_TIMEOUT_SECONDS:
            has_moved_tasks = await self._client.run_on_scheduler(
                reassign_tasks, address, self._get_pending_keys(), is_frozen
            )
            activity.is_evacuated |= is_frozen and has_moved_tasks
