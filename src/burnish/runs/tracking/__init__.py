"""Reports to experiment trackers. Whatever goes wrong with one, training goes on."""

from burnish.runs.tracking.dispatch import Trackers, check_installed

__all__ = ["Trackers", "check_installed"]
