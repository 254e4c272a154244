from engine.kernels.reference_delta_rule import delta_rule as delta_rule
