"""Exports a checkpoint's weights as a Hugging Face model directory. `exporter.py` is the way in."""
