"""Pages that other nodes hold. `pool/pages.py` is the other end."""
