"""Files on disk: atomic writes, hashes, the cache, and fetching from the network."""
