"""The passes that turn any importer's graph into readable source."""
