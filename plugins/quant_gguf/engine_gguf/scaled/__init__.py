"""The types in which each weight has a code of its own: Q4_0 to Q8_0, the K types, IQ4, FP4 and TQ2_0."""
