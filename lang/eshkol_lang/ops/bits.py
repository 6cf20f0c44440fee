"""The bits of a tensor's elements: the module `eshkol/bits`."""
