"""Modules and fused blocks built from the ops."""
