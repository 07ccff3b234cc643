"""Milepost's control plane."""
