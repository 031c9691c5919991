"""What a rank does with a Config: train, evaluate, profile or predict."""
