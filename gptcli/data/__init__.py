"""From files to documents, tokens and batches."""
