"""Causal attention over a flat batch, with no padding and no [tokens, tokens] mask.

Queries are [tokens, heads, head_dim]; keys and values may have fewer heads.
"""
