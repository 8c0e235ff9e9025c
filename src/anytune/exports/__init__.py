"""A trained model in the forms that other programs load, each checked against it."""
