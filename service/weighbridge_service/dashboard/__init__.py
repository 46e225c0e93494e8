"""The dashboard is a set of static files that poll the public API. There is no build step."""

from pathlib import Path

STATIC_FOLDER = Path(__file__).with_name("static")
