"""Short digests for ids and change detection. They are stored, so the algorithm must not change."""

import hashlib
import json


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
