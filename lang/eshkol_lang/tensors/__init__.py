"""What an op is, and the dtypes, sizes and handlers that every op shares."""
