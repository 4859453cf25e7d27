"""Recipes of version 2, for logs: Parquet files that are streamed, with ids in dynamic tables."""
