"""A computation as a graph of ops: what an importer builds and an exporter reads."""
