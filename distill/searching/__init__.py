"""Index, search and classify embeddings. No module here imports torch."""
