"""An archive's tensors by name: finding them, joining the pieces that ranks saved, and reading or writing them out."""
