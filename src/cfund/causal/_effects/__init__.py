"""`effect`: estimates from models of the treatment and the outcome, and their checks."""
