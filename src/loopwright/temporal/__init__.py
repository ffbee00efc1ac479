"""Running flows on a fleet of workers: Temporal queues the runs, and the store keeps them."""

from .connection import TemporalError
from .fleet import Fleet
from .remote import RemoteFlow
from .worker import Worker

__all__ = ["Fleet", "RemoteFlow", "TemporalError", "Worker"]
