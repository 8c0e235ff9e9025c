"""Writes a conversation with a chat template, and finds which characters are the assistant's."""
