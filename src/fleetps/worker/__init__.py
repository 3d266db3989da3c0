"""The training side: the distributed optimizer, embeddings, prefetching and the client."""
