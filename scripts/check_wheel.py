"""Builds the wheel, installs it elsewhere, runs the main job and fetches the dashboard."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.demo import REQUEST
from tests import servers
from weighbridge_service.dashboard import STATIC_FOLDER

ROOT = Path(__file__).resolve().parents[1]


def install_wheel(folder: Path) -> Path:
    """Returns the command `weighbridge` of a new virtual environment."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    install = [*pip, "--python", folder / "venv", "install", "--no-compile"]
    install += ["--constraint", ROOT / "constraints.txt"]
    subprocess.run([*install, *folder.glob("*.whl")], check=True)
    return folder / "venv/bin/weighbridge"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        program = install_wheel(Path(scratch))
        with servers.service(Path(scratch), program=str(program)) as (_, api):
            job = api.post("/jobs", json=REQUEST).raise_for_status().json()
            while not job["finished_at"]:
                job = api.get(f"/jobs/{job['id']}", params={"wait": 60}).json()
            if job["verdict"] != "pass":
                sys.exit(f"the job did not pass: {json.dumps(job)}")
            for file in STATIC_FOLDER.iterdir():
                if api.get(f"/static/{file.name}").content != file.read_bytes():
                    sys.exit(f"the wheel lacks {file.name}")
            for route in ("/", "/docs", f"/jobs/{job['id']}/report.html"):
                api.get(route).raise_for_status()
    print("The wheel passed the main job, and served the dashboard.")


if __name__ == "__main__":
    main()
