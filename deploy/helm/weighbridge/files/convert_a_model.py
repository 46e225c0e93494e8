"""`helm test`: puts a tiny checkpoint in the store, and has the service convert and check it."""

import json
import os
import secrets
import sys

import httpx2
import numpy as np

from weighbridge.storage.locations import join, open_folder

weights = np.random.default_rng(0).normal(0, 0.05, (64, 64)).astype("<f4")
entry = {"dtype": "F32", "shape": weights.shape, "data_offsets": [0, weights.nbytes]}
header = json.dumps({"layer.weight": entry}).encode()
folder = open_folder(join(os.environ["WEIGHBRIDGE_STORE"], "helm-test", secrets.token_hex(8)))
folder.put("in/model.safetensors", len(header).to_bytes(8, "little") + header + weights.tobytes())

token = os.environ.get("WEIGHBRIDGE_API_TOKENS", "").split(",")[0].strip()
headers = {"Authorization": f"Bearer {token}"} if token else {}
request = {
    "source": join(folder.uri, "in"),
    "destination": join(folder.uri, "out"),
    "target": {"format": "torch", "dtype": "bfloat16"},
    "labels": {"origin": "helm-test"},
}
try:
    with httpx2.Client(base_url=sys.argv[1], headers=headers, timeout=300, trust_env=False) as api:
        job = api.post("/jobs", json=request).raise_for_status().json()
        job = api.get(f"/jobs/{job['id']}", params={"wait": 240}).raise_for_status().json()
finally:
    folder.remove_all()
print(job["id"], job["status"], job["verdict"], job["error"] or job["waiting_for"] or "")
sys.exit(job["status"] != "succeeded")
