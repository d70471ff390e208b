"""The hash in revisions and names. It must come out the same in every release."""

import hashlib
import json


def digest(value: object) -> str:
    """Ten consonants: never a word, and never a number to a YAML parser."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    hashed = hashlib.sha256(text.encode()).digest()
    return "".join("bcdfghjklmnpqrstvwxz"[byte % 20] for byte in hashed[:10])
