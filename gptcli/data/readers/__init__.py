"""Readers that turn files into text and records: archives, books, JSON, CSV and Parquet."""
