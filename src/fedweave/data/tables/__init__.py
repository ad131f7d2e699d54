"""Reads tables: CSV, JSON Lines, Parquet, workbooks and data frames."""
