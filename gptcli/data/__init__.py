"""The data pipeline, from files to documents, tokens and batches."""
