"""What a worker does with a step: stage it, run the model, sample."""
