"""From a row of any shape to a conversation or a plain text."""
