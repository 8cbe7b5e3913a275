"""Datasets over Parquet, JSON Lines and text files."""
