"""Interprets a row of any shape, such as Alpaca's or ShareGPT's, as a conversation, a plain text or token ids."""
