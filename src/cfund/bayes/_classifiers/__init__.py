"""What a classifier's or a test's output means: confusion matrices, thresholds and prevalence."""
