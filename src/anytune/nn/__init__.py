"""Modules and fused blocks built from the ops: adapted linear layers, experts, attention and MLP blocks."""
