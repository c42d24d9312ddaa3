"""Find a run's episodes and show them as conversations, in the report and on the server's page."""

from pathlib import Path

ASSETS = Path(__file__).with_name("assets")
