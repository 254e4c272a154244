"""From a model's name to a running model: checkpoints, negotiation, the plan and the load pipeline."""
