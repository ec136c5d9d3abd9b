"""Defines the error for a workload that cannot be used."""

from tokendyno_errors import UsageError


class WorkloadError(UsageError):
    """A workload that cannot be found, read or fitted."""
