"""`check`: source run on abstract values, to find what is wrong before anything is computed."""
