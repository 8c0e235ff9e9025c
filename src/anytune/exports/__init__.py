"""Writes a trained model in the formats that other programs load, and verifies each export against that model."""
