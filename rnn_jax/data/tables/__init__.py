"""Time series from CSV and TSV files as people save them, read through duckdb.

A column's name and the file's path never enter SQL: columns are c0, c1, ..., and all else is a bound parameter.
"""
