"""Renders a conversation with a chat template, and finds the characters that the assistant generates."""
