"""Recurrent layers: the module `eshkol/recurrent`."""
