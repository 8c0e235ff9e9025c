"""Generation, sampling and scoring with a trained model."""
