"""What the importer and the reference do for a quantised model, beyond reading its nodes."""
