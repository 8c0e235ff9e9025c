"""Images as files, as the tokens that a model's processor makes of them, and as cached features."""
