"""The types in which several weights share an index into a fixed grid: IQ1 to IQ3, and TQ1_0."""
